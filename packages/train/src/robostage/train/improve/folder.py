"""Where a loop keeps what it makes. Whether a step is finished is read from its output, and noted nowhere else.

improve.json                     the settings, which a rerun must keep
inputs.json                      digests of the datasets that it was given
rollouts/<policy>/               a policy is `start` or `<variant>-<round>`, and a variant is the method or a control
pairs/<policy>-<votes>[-demonstrations]/
checkpoints/<config>/<policy>/
evaluations/
report.html, summary.json
"""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from robostage.core import open_dataset
from robostage.core.recorded_policy import interventions
from robostage.train.checkpoint import Checkpoint, run_folder, saved_steps
from robostage.train.evaluation.results import EVALUATIONS_FOLDER, SUMMARY_FILE, Evaluation
from robostage.train.improve.settings import ImproveSettings

START = "start"
SAMPLE_CONFIG = "pi05_tiny"
SPEEDS_TAG = ".speeds"
SUCCESS_COLUMN = "next.success"
WITHOUT_ROLLOUTS = "demonstrations"
_VARIANTS_ON_PAIRS = ("clone_winners", "preference", "successes")


def policy_name(variant: str, round_number: int) -> str:
    return f"{variant}-{round_number}" if round_number else START


@dataclass(frozen=True)
class LoopFolder:
    root: Path
    settings: ImproveSettings
    _corrections: dict[Path, list[int]] = field(default_factory=dict, repr=False)

    @property
    def report(self) -> Path:
        return self.root / "report.html"

    @property
    def summary(self) -> Path:
        return self.root / "summary.json"

    @property
    def start(self) -> Path:
        return self.settings.policy or run_folder(self.root, SAMPLE_CONFIG, START)

    @cached_property
    def demonstrations(self) -> Path:
        return self.settings.data_root or Path(str(Checkpoint.open(self.start).config.data.repo_id))

    def run(self, policy: str) -> Path:
        return self.start if policy == START else run_folder(self.root, Checkpoint.open(self.start).config.name, policy)

    def is_trained(self, policy: str, steps: int) -> bool:
        return max(saved_steps(self.run(policy)), default=0) >= steps

    def rollouts(self, variant: str, round_number: int) -> Path:
        """The rollouts that a round learns from. In the first round, all variants share the starting policy's."""
        given = self.settings.rollouts
        return given[round_number - 1] if given else self.root / "rollouts" / policy_name(variant, round_number - 1)

    def pairs(self, variant: str, round_number: int) -> dict[Path, tuple[Path, ...]]:
        """A round's folders of pairs, each with the dataset that it pairs with itself, or the two that it pairs."""
        name = f"{policy_name(variant, round_number - 1)}-{self.votes(variant)}"
        rollouts, pairings = self.rollouts(variant, round_number), {}
        if variant in _VARIANTS_ON_PAIRS or (self.is_scored(variant, round_number) and not self.settings.progress):
            pairings[name] = [rollouts]  # a build also writes the progress of every frame
        # Rollouts hold little that the policy does not already do, so the good demonstrations must win pairs too.
        if variant in _VARIANTS_ON_PAIRS and self.can_vote_on_demonstrations(variant):
            pairings[f"{name}-demonstrations"] = [self.demonstrations, rollouts]
        return {self.root / "pairs" / folder: tuple(datasets) for folder, datasets in pairings.items()}

    def is_scored(self, variant: str, round_number: int) -> bool:
        """Whether the round learns by the rollouts' progress.

        Where a person took over, it learns from that alone: lerobot cuts such a recording into episodes by the clock.
        """
        is_corrected = bool(self.settings.rollouts and self.corrections(self.rollouts(variant, round_number)))
        return variant in ("best_tries", "advantage") and not is_corrected

    def corrections(self, rollouts: Path) -> list[int]:
        """For each episode in which someone took over, the number of frames."""
        if rollouts not in self._corrections:
            counts = (int(interventions(episode).sum()) for episode in open_dataset(rollouts))
            self._corrections[rollouts] = list(filter(None, counts))
        return self._corrections[rollouts]

    def can_vote_on_demonstrations(self, variant: str) -> bool:
        return self.votes(variant) == "video" or SUCCESS_COLUMN in open_dataset(self.demonstrations).columns

    def votes(self, variant: str) -> str:
        return variant if variant == "successes" else "video"

    def evaluation(self, tag: str) -> Evaluation | None:
        """The finished evaluation with this tag, which is a policy's name."""
        found = (self.root / EVALUATIONS_FOLDER).glob(f"*/*/*-{tag}/{SUMMARY_FILE}")
        return next((Evaluation.open(file.parent) for file in found), None)
