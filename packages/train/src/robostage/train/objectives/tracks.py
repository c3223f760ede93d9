"""Flow matching on the actions and on the point tracks, which share the flow time."""

from collections.abc import Mapping

from torch import Tensor, nn

from robostage.train.objectives.flow_matching import FlowBatch, FlowMatching, mean_over_speeds


class Tracks(FlowMatching):
    @property
    def weights(self) -> Mapping[str, float]:
        return {**super().weights, "track_loss": self.config.track_loss_weight}

    def losses(self, model: nn.Module, batch: FlowBatch) -> Mapping[str, Tensor]:
        actions, tracks = map(mean_over_speeds, model(batch.observation, batch.targets, batch.noise))
        return {"action_loss": actions, "track_loss": tracks}


OBJECTIVE = Tracks
