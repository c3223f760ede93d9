"""Where a loop keeps what it makes. Whether a step is finished is read from its output, and noted nowhere else.

improve.json                     the settings, which a rerun must keep
rollouts/<policy>/               a policy is `start` or `<arm>-<round>`, and an arm is the method or a control
pairs/<policy>-<votes>/
checkpoints/<config>/<policy>/
evaluations/
report.html, summary.json
"""

from dataclasses import dataclass
from pathlib import Path

from robostage.train.checkpoint import Checkpoint, run_folder, saved_steps
from robostage.train.evaluation.results import EVALUATIONS_FOLDER, SUMMARY_FILE, Evaluation
from robostage.train.improve.settings import ImproveSettings

START = "start"
SAMPLE_CONFIG = "pi05_tiny"
SPEEDS_TAG = ".speeds"


def policy_name(arm: str, round_number: int) -> str:
    return f"{arm}-{round_number}" if round_number else START


@dataclass(frozen=True)
class Layout:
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

    def run(self, policy: str) -> Path:
        return self.start if policy == START else run_folder(self.root, Checkpoint.open(self.start).config.name, policy)

    def is_trained(self, policy: str, steps: int) -> bool:
        return max(saved_steps(self.run(policy)), default=0) >= steps

    def rollouts(self, arm: str, round_number: int) -> Path:
        """Those that a round learns from. Every arm's first round has the same."""
        given = self.settings.rollouts
        return given[round_number - 1] if given else self.root / "rollouts" / policy_name(arm, round_number - 1)

    def pairs(self, arm: str, round_number: int) -> dict[Path, bool]:
        """A round's folders of pairs, and for each whether one side is the demonstrations and not the rollouts."""
        if arm == "demonstrations":
            return {}
        name = f"{policy_name(arm, round_number - 1)}-{self.votes(arm)}"
        folders = {self.root / "pairs" / name: False}
        # Pushing losers away with nothing better than rollouts to pull towards would only unlearn the task.
        return folders | ({self.root / "pairs" / f"{name}-demonstrations": True} if self.prefers(arm) else {})

    def votes(self, arm: str) -> str:
        return arm if arm in ("rewards", "successes") else "video"

    def prefers(self, arm: str) -> bool:
        """Whether the arm trains with the preference loss."""
        return (self.settings.method if arm == "rewards" else arm) == "preference"

    def evaluation(self, tag: str) -> Evaluation | None:
        """The finished evaluation with this tag, which is a policy's name."""
        found = (self.root / EVALUATIONS_FOLDER).glob(f"*/*/*-{tag}/{SUMMARY_FILE}")
        return next((Evaluation.open(file.parent) for file in found), None)
