"""What an evaluation needs to know of a policy. A server sends it with its metadata, so it holds no path."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from robostage.core.errors import SettingsError
from robostage.core.progress import say
from robostage.core.retime.chunks import ChunkResampler
from robostage.core.retime.settings import STOCK_ACTION_LIMIT, RetimeSettings
from robostage.core.robot.parts import ActionPart
from robostage.core.robot.speeds import Auto, Speed, settled
from robostage.core.settings import Settings, setting
from robostage.train.checkpoint import Checkpoint
from robostage.train.data.config import DataConfig
from robostage.train.model.config import check_speed_limits

METADATA_KEY = "evaluation"


@dataclass(frozen=True)
class PolicyInfo(Settings):
    """The defaults are for a policy that tells nothing of itself. It is sent what openpi's LIBERO client sends."""

    run: str
    config: str = "external"
    run_id: str | None = None
    step: int = 0
    stand_in: bool = False
    is_published: bool = False
    batch_size: int | None = None
    controller: str | None = "stock"
    speed_integration: str = "unknown"
    speed_limits: tuple[float, ...] | None = None
    eval_speeds: tuple[float, ...] = (1.0,)
    action_horizon: int | None = None
    action_dim: int | None = None
    state_dim: int | None = None
    reads_state: bool = True
    prompts: tuple[str, ...] = ()
    camera_size: int | None = None
    """The longest side of the training data's frames."""
    data: DataConfig = setting(DataConfig())
    training_data: str | None = None
    """A digest of the states and actions that it was trained on."""
    predicts_tracks: bool = False

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        config, statistics = checkpoint.config, checkpoint.statistics()
        return cls(
            run=checkpoint.run_name,
            config=config.name,
            run_id=checkpoint.run_id,
            step=checkpoint.step,
            stand_in=checkpoint.stand_in,
            is_published=checkpoint.published is not None,
            batch_size=None if checkpoint.published else config.batch_size,
            controller=checkpoint.controller,
            speed_integration=config.model.speed_integration,
            speed_limits=config.model.speed_limits,
            eval_speeds=checkpoint.eval_speeds,
            action_horizon=config.model.action_horizon,
            action_dim=statistics.actions.width,
            state_dim=statistics.state.width,
            reads_state=config.model.state_input or bool(config.data.relative_actions),
            prompts=checkpoint.prompts,
            camera_size=max(side for size in checkpoint.camera_sizes.values() for side in size),
            data=replace(
                config.data,
                repo_id=None,
                extra_repo_ids=(),
                weights=(),
                robot_file=None,
                labels=None,
                selection=None,
                robot=checkpoint.robot(),
                auto=replace(config.data.auto, profile=None),
            ),
            predicts_tracks=config.model.track_head_dim > 0,
            training_data=checkpoint.identity.get("dataset", {}).get("states_and_actions"),
        )

    @property
    def parts(self) -> tuple[ActionPart, ...]:
        """None are known of a policy that tells nothing of itself."""
        return self.data.robot.parts if self.data.robot else ()

    @property
    def can_be_resampled(self) -> bool:
        return bool(self.parts) and not self.predicts_tracks

    def resampler(self, controller: str | None = None) -> ChunkResampler:
        """Retimes chunks as this policy's data would be, within the range of `controller` or else of its own."""
        data, controller = self.data, controller or self.controller
        if not self.parts and (self.run_id or controller == "gym"):
            raise SettingsError(
                f"{self.run} does not record what its actions mean, so its chunks cannot be resampled.",
                "Train with --data.action-space and --data.gripper-columns, or with --data.robot-file.",
            )
        if self.predicts_tracks:
            raise SettingsError(
                f"{self.run} is a track policy, whose tracks cannot be resampled.", "Train it at speeds."
            )
        check_speed_limits(1.0, self.speed_limits)
        limit = {"stock": STOCK_ACTION_LIMIT, "widened": None}.get(controller or "", data.action_limit)
        lag = 1 if limit else data.tracking_lag or 1
        return ChunkResampler(
            RetimeSettings(
                parts=self.parts or None, action_limit=limit, gripper_dwell=data.gripper_dwell, tracking_lag=lag
            )
        )

    def check_speeds(self, speeds: Iterable[Speed]) -> tuple[Speed, ...]:
        """Refuse a speed that it cannot be told, and warn of one that it may not follow. Auto gets its ceiling."""
        speeds = tuple(dict.fromkeys(settled(speed, self.data.max_speed) for speed in speeds))
        for speed in (speed for speed in speeds if not isinstance(speed, Auto)):
            check_speed_limits(speed, self.speed_limits)
            if self.speed_integration == "none" and speed != 1:
                say(f"Warning: this policy is not told the speed, so it cannot follow {speed:g}x.")
            elif self.run_id and (warning := self.data.speed_warning(speed)):
                say(f"Warning: {warning}")
        return speeds
