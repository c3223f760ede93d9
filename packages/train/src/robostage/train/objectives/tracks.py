"""Flow matching on the actions and on the point tracks, which share the flow time."""

from collections.abc import Mapping

from torch import Tensor, nn

from robostage.train.configs import TrainConfig
from robostage.train.data import Loader
from robostage.train.objectives.flow_matching import FlowBatch, FlowMatching, mean_over_chunks


class Tracks(FlowMatching):
    def __init__(self, config: TrainConfig, loader: Loader) -> None:
        config.require("objective", config.model.track_head_dim > 0, "another, since this model has no track head")
        super().__init__(config, loader)

    @property
    def weights(self) -> Mapping[str, float]:
        return {**super().weights, "track_loss": self.config.track_loss_weight}

    def losses(self, model: nn.Module, batch: FlowBatch) -> Mapping[str, Tensor]:
        actions, tracks = map(mean_over_chunks, model(batch.observation, batch.targets, batch.noise))
        return {"action_loss": actions, "track_loss": tracks}


OBJECTIVE = Tracks
