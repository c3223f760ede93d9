"""The study, as the `robostage` commands that carry it out."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from robostage.train.evaluation.settings import WIDE_SPEEDS

CONFIG = "pi05_tiny"
UNSEEN_SPEEDS = (0.6, 1.6)
SHORT_SPEEDS = (0.5, 1.0, 2.0)

LONG_RUNS = ("range_wide", "range_base")
SHORT_RUNS = {
    "text": ("--data.speed-integration=text",),
    "soft_prompt": ("--data.speed-integration=soft_prompt",),
    "modulation": ("--data.speed-integration=modulation",),
    "shared_prefix": ("--data.speed-integration=modulation", "--data.shared-prefix"),
    "blocks": ("--data.speed-integration=text", "--data.retime-scheme=blocks"),
}
RUNS = (*LONG_RUNS, *SHORT_RUNS)
# Each short run, and the one that it differs from in a single setting.
COMPARISONS = {"soft_prompt": "text", "modulation": "text", "shared_prefix": "modulation", "blocks": "text"}

_RECORDING = ("--tasks=lift", "--controller=widened", "--image-size=64", "--no-video", "--seed=1")
# The hand shakes and aims badly, so that the data shows how to recover. The policy learns the action that was meant.
_CLUMSINESS = ("--noise=0.15", "--twist=25", "--off-centre=10")
_DATA = ("--data.action-column=intended_action", "--data.no-augment", "--data.cache-mb=4096")
_TRAINING = ("--device=cpu", "--num-workers=0", "--log-interval=100", "--save-interval=500")


@dataclass(frozen=True)
class Step:
    """One command. Running it again continues it, or does nothing if it is finished."""

    name: str
    arguments: tuple[str, ...]


@dataclass(frozen=True)
class Study:
    """The defaults give the figures in the docs. The recipe was chosen with a `start_seed` of 7 or 100."""

    out: Path
    episodes: int = 800
    long_steps: int = 20_000
    short_steps: int = 4000
    starts: int = 50
    start_seed: int = 2026
    training_seed: int = 42

    @property
    def dataset(self) -> Path:
        return self.out / "demonstrations"

    def project_root(self, run: str) -> Path:
        """The long runs share one project and one report, and the short runs another."""
        return self.out / ("long" if run in LONG_RUNS else "short")

    def steps(self, run: str) -> int:
        return self.long_steps if run in LONG_RUNS else self.short_steps

    def speeds(self, run: str) -> tuple[float, ...]:
        """The speeds that a run is evaluated at."""
        return tuple(sorted((*WIDE_SPEEDS, *UNSEEN_SPEEDS))) if run in LONG_RUNS else SHORT_SPEEDS

    def evaluation_name(self, run: str) -> str:
        return f"{self.steps(run)}-widened"

    def record(self) -> Step:
        flags = (*_RECORDING, *_CLUMSINESS, f"--episodes={self.episodes}")
        return Step("record", ("sim", "record", str(self.dataset), *flags))

    def train(self, run: str) -> Step:
        if run in LONG_RUNS:
            command = ("ablate", f"--train-config={CONFIG}", f"--only={run}", f"--data-root={self.dataset}")
            own = ("--no-wandb", f"--log-dir=logs/{run}", "--extra-train-arg=--eval-interval=1000")
        else:
            command = ("run", CONFIG, f"--exp-name={run}", f"--data.repo-id={self.dataset}")
            own = (
                "--no-wandb-enabled",
                "--eval-interval=500",
                f"--data.assets.asset-id={run}",
                f"--data.online-sliding-speeds={_listed(SHORT_SPEEDS)}",
                *SHORT_RUNS[run],
            )
        budget = (f"--num-train-steps={self.steps(run)}", f"--seed={self.training_seed}")
        return Step(f"train-{run}", ("train", *command, self._root(run), *budget, *_DATA, *_TRAINING, *own))

    def evaluate(self, run: str) -> Step:
        policy = (self._root(run), f"--only={run}", f"--step={self.steps(run)}", "--device=cpu", "--workers=0")
        episodes = (f"--speeds={_listed(self.speeds(run))}", f"--starts={self.starts}", f"--seed={self.start_seed}")
        return Step(f"eval-{run}", ("train", "eval", *policy, *episodes))

    def report(self, run: str) -> Step:
        """The report that `run` is in."""
        clips = (f"--clip-speeds={_listed(SHORT_SPEEDS)}", "--gif")
        return Step(f"report-{self.project_root(run).name}", ("train", "report", self._root(run), *clips))

    def _root(self, run: str) -> str:
        return f"--project-root={self.project_root(run)}"


def _listed(speeds: Iterable[float]) -> str:
    return ",".join(f"{speed:g}" for speed in speeds)
