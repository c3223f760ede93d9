"""What an open-loop evaluation is asked to do."""

from dataclasses import dataclass

from robostage.core.cli import SpeedList
from robostage.core.robot.parts import ActionSpace
from robostage.core.robot.speeds import Speed, as_speed
from robostage.core.settings import Settings, setting
from robostage.train.evaluation.settings import NAME_HELP
from robostage.train.model.config import flow_steps_setting


@dataclass(frozen=True)
class OpenLoopSettings(Settings):
    speeds: tuple[Speed, ...] | None = setting(
        None, "The speeds to command: numbers, or auto.", flag_type=SpeedList(), shown_default="the run's eval speeds"
    )
    chunks: int = setting(256, "Evenly spread frames to predict from, at each speed.", at_least=1, at_most=100_000)
    seed: int = setting(7, "Decides the policy's noise.", at_least=0)
    repo_id: str | None = setting(None, "Where the training dataset is now, if it has moved.")
    test_repo_id: str | None = setting(None, "Another dataset of the same robot, all of whose episodes are used.")
    action_space: ActionSpace | None = setting(None, "For the baseline, if training did not need to know it.")
    device: str = setting("auto", "Where the policy runs: auto, cpu, cuda or cuda:<number>.")
    tokenizer: str | None = setting(None, "PaliGemma's tokenizer.model.", shown_default="the checkpoint's or the Hub's")
    flow_steps: int | None = flow_steps_setting()
    fast_paths: bool = setting(True, "On a GPU: compiled layers and CUDA graphs.")
    name: str | None = setting(None, NAME_HELP)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "speeds", self.speeds and tuple(map(as_speed, self.speeds)))
        self.require("repo_id", None in (self.repo_id, self.test_repo_id), "left out beside --test-repo-id")
