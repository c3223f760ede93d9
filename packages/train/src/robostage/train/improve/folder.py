"""Where a loop keeps what it makes. Whether a step is finished is read from its output, and noted nowhere else.

improve.json                     the settings, which a rerun must keep
inputs.json                      digests of the datasets that it was given
rollouts/<policy>/               a policy is `start` or `<variant>-<round>`, and a variant is the method or a control
pairs/<policy>-<votes>[-demonstrations|-only-demonstrations]/
checkpoints/<config>/<policy>/
evaluations/
report.html, summary.json
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from robostage.core import open_dataset
from robostage.core.roles import find_column
from robostage.train.checkpoint import Checkpoint, run_folder, saved_steps
from robostage.train.evaluation.results import EVALUATIONS_FOLDER, SUMMARY_FILE, Evaluation
from robostage.train.improve.settings import ImproveSettings

START = "start"
SAMPLE_CONFIG = "pi05_tiny"
SPEEDS_TAG = ".speeds"
SUCCESS_COLUMN = "next.success"
VARIANTS_WITHOUT_ROLLOUTS = ("demonstrations", "best_demonstrations")


def policy_name(variant: str, round_number: int) -> str:
    return f"{variant}-{round_number}" if round_number else START


@dataclass(frozen=True)
class LoopFolder:
    root: Path
    settings: ImproveSettings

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
        pairings: dict[str, tuple[Path, ...]] = {}
        if variant == "best_demonstrations":
            pairings[f"{name}-only-demonstrations"] = (self.demonstrations,)
        elif variant != "demonstrations":
            rollouts = self.rollouts(variant, round_number)
            pairings[name] = (rollouts,)
            # Rollouts hold little that the policy does not already do, so the good demonstrations must win pairs too.
            if self.can_vote_on_demonstrations(variant):
                pairings[f"{name}-demonstrations"] = (self.demonstrations, rollouts)
        return {self.root / "pairs" / folder: datasets for folder, datasets in pairings.items()}

    def can_vote_on_demonstrations(self, variant: str) -> bool:
        if self.votes(variant) == "video":
            return True
        source = open_dataset(self.demonstrations)
        return SUCCESS_COLUMN in source.columns if variant == "successes" else find_column(source, "reward") is not None

    def votes(self, variant: str) -> str:
        return variant if variant in ("rewards", "successes") else "video"

    def prefers(self, variant: str) -> bool:
        """Whether the variant trains with the preference loss."""
        return (self.settings.method if variant == "rewards" else variant) == "preference"

    def evaluation(self, tag: str) -> Evaluation | None:
        """The finished evaluation with this tag, which is a policy's name."""
        found = (self.root / EVALUATIONS_FOLDER).glob(f"*/*/*-{tag}/{SUMMARY_FILE}")
        return next((Evaluation.open(file.parent) for file in found), None)
