"""How the loop of rounds runs. The commands' flags come from here, so it imports nothing heavy."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from robostage.core.errors import SettingsError
from robostage.core.hub import local_dataset
from robostage.core.settings import Settings, setting
from robostage.train.evaluation.settings import NOISE_HELP

type Method = Literal["best_tries", "advantage", "corrections", "clone_winners", "preference"]
type Control = Literal["demonstrations", "successes", "best_tries", "advantage", "clone_winners", "preference"]

_STARTS_AND_TRIES = {"best_tries": (80, 4), "corrections": (20, 1)}
_USUAL_STARTS_AND_TRIES = (300, 1)
_TRIES_ON_THE_SAMPLE = 12  # its policy succeeds about once in fifteen tries, and a round needs a good one


def controls_need_a_simulator() -> SettingsError:
    return SettingsError(
        "--controls cannot go with --rollouts: a control needs rollouts of its own, and a simulator to be scored in.",
        "Leave out --controls.",
    )


@dataclass(frozen=True)
class ImproveSettings(Settings):
    """One loop. A rerun may add rounds, controls and real rollouts, and must keep the rest."""

    policy: Path | None = setting(None, "The starting checkpoint.", shown_default="a tiny one, trained on the sample")
    data_root: Path | None = setting(None, "Its demonstrations.", shown_default="where its checkpoint says")
    rounds: int = setting(3, "Rounds of recording, labelling and training.", at_least=1, at_most=100)
    method: Method = setting("best_tries", "What to learn from the rollouts.")
    controls: tuple[Control, ...] = setting(("demonstrations",), "Loops to run beside it, with as many steps.")
    rollouts: tuple[Path, ...] = setting((), "Datasets from a real robot, one a round. No simulator is then used.")
    tasks: tuple[str, ...] | None = setting(None, "The simulator's tasks.", shown_default="those of the policy")
    seed: int = setting(
        1, "Decides the recorded starts, the noise, the pairs and the batches.", at_least=0, below=10**6
    )
    record_starts: int | None = setting(
        None, "New starts a task and round.", at_least=1, shown_default="80; for corrections 20, and for others 300"
    )
    repeats: int | None = setting(
        None, "Tries from each.", at_least=1, shown_default="4 for best_tries, or 12 on the sample; else 1"
    )
    noise: float = setting(0.02, NOISE_HELP, at_least=0, at_most=1)
    rollout_steps: int | None = setting(None, "The length of a rollout.", at_least=2, shown_default="the task's cap")
    segment_steps: int | None = setting(
        None, "For pairs, the length of a segment.", at_least=1, shown_default="a whole rollout"
    )
    pairs: int = setting(8000, "Pairs to draw in a round.", at_least=1)
    keep: float = setting(0.25, "The share of them to keep, clearest first.", above=0, at_most=1)
    encoder: str = setting("timm:resnet18.a1_in1k", "What reads the video: `pbrl build`'s --feature-extractor.")
    frame_stride: int = setting(5, "It reads one frame in this many.", at_least=1)
    label_args: str = setting("", "More flags for `robostage pbrl build` on video, as one quoted string.")
    train_steps: int = setting(2000, "Training steps in a round.", at_least=1)
    train_args: str = setting("", "More flags for `robostage train run`, as one quoted string.")
    starts: int = setting(150, "Starts for each task on which success is reported.", at_least=1)
    selection_starts: int = setting(50, "Other starts, on which the best round is chosen.", at_least=1)
    speed_starts: int = setting(30, "Starts on which the chosen round's speeds are measured.", at_least=0)
    start_seed: int = setting(2026, "Decides those three sets. Tune on another one than you report.", at_least=0)
    trials: tuple[Path, ...] = setting((), "More of the robot's rollouts, which only evaluate the rounds.")
    progress: tuple[Path, ...] = setting(
        (), "In place of our scorer: a reward model's progress file for each of --rollouts that has no corrections."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rollouts and self.controls not in ((), ImproveSettings.controls):
            raise controls_need_a_simulator()
        controls = () if self.rollouts else (name for name in self.controls if name != self.method)
        object.__setattr__(self, "controls", tuple(dict.fromkeys(controls)))
        object.__setattr__(self, "rollouts", tuple(map(local_dataset, self.rollouts)))
        object.__setattr__(self, "trials", tuple(map(local_dataset, self.trials)))
        self.require("trials", bool(self.rollouts) or not self.trials, "left out without --rollouts")
        takes_progress = bool(self.rollouts) and self.method in ("best_tries", "advantage")
        self.require("progress", takes_progress or not self.progress, "only for --rollouts, by best_tries or advantage")
        object.__setattr__(self, "progress", tuple(file.expanduser().absolute() for file in self.progress))
        # The others would learn from the expert's corrections too, since the first round's rollouts are shared.
        is_alone = self.method != "corrections" or set(self.controls) <= {"demonstrations"}
        self.require("controls", is_alone, "demonstrations or none, beside corrections")
        starts, tries = _STARTS_AND_TRIES.get(self.method, _USUAL_STARTS_AND_TRIES)
        if self.policy is None and self.method == "best_tries":
            tries = _TRIES_ON_THE_SAMPLE
        object.__setattr__(self, "record_starts", self.record_starts or starts)
        object.__setattr__(self, "repeats", self.repeats or tries)
        if self.rollouts:
            object.__setattr__(self, "rounds", len(self.rollouts))
        object.__setattr__(self, "policy", self.policy and self.policy.expanduser().absolute())
        object.__setattr__(self, "data_root", self.data_root and local_dataset(self.data_root))
        given = self.rollouts or self.data_root
        self.require("policy", self.policy is not None or not given, "the checkpoint to improve (for Make, POLICY)")

    @property
    def variants(self) -> tuple[str, ...]:
        return (self.method, *self.controls)
