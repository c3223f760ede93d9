"""Reads the training runs, evaluations and replays under a project root."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from robostage.core.errors import RobostageError
from robostage.core.trials import TrialScore, read_all_trials, score_trials
from robostage.train.checkpoint import METRICS_FILE, Checkpoint, read_metrics, run_folder
from robostage.train.evaluation.replay import REPLAY_FILE, REPLAYS_FOLDER, ReplayResult, read_replay
from robostage.train.evaluation.results import (
    DESCRIPTION_FILE,
    EVALUATIONS_FOLDER,
    Evaluation,
    comparison_note,
)
from robostage.train.evaluation.runs import select_runs, short_name
from robostage.train.evaluation.settings import ReportSettings
from robostage.train.open_loop.results import OPEN_LOOP_FOLDER, RESULT_FILE, OpenLoopResult


@dataclass(frozen=True)
class Run:
    """A training run and its evaluations. Either may be absent."""

    label: str
    config: str
    name: str
    checkpoint: Checkpoint | None
    metrics: Sequence[Mapping[str, float]]
    evaluations: Sequence[Evaluation]
    open_loop: Sequence[OpenLoopResult] = ()

    @property
    def stand_in(self) -> bool:
        known = [one.stand_in for one in (self.checkpoint, *self.evaluations) if one is not None]
        return any(known) if known else "tiny" in self.config

    def curve(self, metric: str) -> list[tuple[int, float]]:
        return [(int(line["step"]), line[metric]) for line in self.metrics if metric in line]

    def label_of(self, evaluation: Evaluation) -> str:
        several_steps = len({one.step for one in self.evaluations}) > 1
        parts = (self.label, evaluation.tag, f"step {evaluation.step}" if several_steps else "", evaluation.controller)
        return ", ".join(part for part in parts if part)


@dataclass(frozen=True)
class ProjectResults:
    runs: Sequence[Run]
    replays: Mapping[str, Sequence[ReplayResult]]  # by the dataset's name
    notes: list[str]  # what was left out or is unfinished, and why
    trials: Sequence[TrialScore] = ()

    @property
    def suites(self) -> list[str]:
        return list(dict.fromkeys(suite for run in self.runs for one in run.evaluations for suite in one.suites))

    def evaluations_of(self, suite: str) -> list[tuple[Run, Evaluation]]:
        return [(run, one) for run in self.runs for one in run.evaluations if suite in one.suites]


def read_project(root: Path, settings: ReportSettings) -> ProjectResults:
    notes: list[str] = []
    replays = {}
    for path in sorted(root.glob(f"{REPLAYS_FOLDER}/*/{REPLAY_FILE}")):
        try:
            replays[path.parent.name] = read_replay(path)
        except RobostageError as error:
            notes.append(f"A replay is left out. {error}")

    trained = [path.parent for path in root.glob(f"checkpoints/*/*/{METRICS_FILE}")]
    evaluated = [path.parents[1] for path in root.glob(f"{EVALUATIONS_FOLDER}/*/*/*/{DESCRIPTION_FILE}")]
    evaluated += [path.parents[1] for path in root.glob(f"{OPEN_LOOP_FOLDER}/*/*/*/{RESULT_FILE}")]
    folders = {run_folder(root, path.parent.name, path.name) for path in (*trained, *evaluated)}
    trials = score_trials(read_all_trials(settings.trials))
    if unmarked := sum(score.unmarked for score in trials):
        notes.append(f"{unmarked} trials are not marked as a success or a failure, and do not count yet.")
    if (replays or trials) and not (folders or settings.only or settings.train_config):
        return ProjectResults([], replays, notes, trials)
    chosen = select_runs(folders, root, settings)

    runs = []
    for folder in chosen:
        config, name = folder.parent.name, folder.name
        is_ambiguous = sum(other.name == name for other in chosen) > 1
        label = f"{short_name(name)} ({config})" if is_ambiguous else short_name(name)
        checkpoint = _newest_checkpoint(folder, notes)
        evaluations = _evaluations(root / EVALUATIONS_FOLDER / config / name, checkpoint, settings.all_steps, notes)
        open_loop = _open_loop(root / OPEN_LOOP_FOLDER / config / name, checkpoint, settings.all_steps, notes)
        run = Run(label, config, name, checkpoint, read_metrics(folder), evaluations, open_loop)
        notes += [f"{run.label_of(one)}: {caveat}" for one in evaluations for caveat in _caveats(one, checkpoint)]
        runs.append(run)
    return ProjectResults(runs, replays, notes, trials)


def _newest_checkpoint(folder: Path, notes: list[str]) -> Checkpoint | None:
    try:
        return Checkpoint.newest(folder)
    except RobostageError as error:
        notes.append(f"A checkpoint cannot be read. {error}")
        return None


def _current[Result: (Evaluation, OpenLoopResult)](
    kind: type[Result], what: str, files: Iterable[Path], checkpoint: Checkpoint | None, notes: list[str]
) -> Iterator[Result]:
    """The results that can be read and belong to this run, and not to an overwritten one of the same name."""
    for file in files:
        try:
            result = kind.open(file.parent)
        except RobostageError as error:
            notes.append(f"{what} is left out. {error}")
            continue
        if checkpoint is not None and result.run_id != checkpoint.run_id:
            notes.append(f"{file.parent} is left out: its run has since been overwritten by another of the same name.")
        else:
            yield result


def _evaluations(folder: Path, checkpoint: Checkpoint | None, all_steps: bool, notes: list[str]) -> list[Evaluation]:
    opened = _current(Evaluation, "An evaluation", folder.glob(f"*/{DESCRIPTION_FILE}"), checkpoint, notes)
    found = sorted((one for one in opened if one.outcomes), key=lambda one: (one.controller, one.tag, one.step))
    return found if all_steps else list({(one.controller, one.tag): one for one in found}.values())


def _open_loop(folder: Path, checkpoint: Checkpoint | None, all_steps: bool, notes: list[str]) -> list[OpenLoopResult]:
    opened = _current(OpenLoopResult, "An open-loop result", folder.glob(f"*/{RESULT_FILE}"), checkpoint, notes)
    found = sorted(opened, key=lambda one: (one.dataset, one.step))
    return found if all_steps else list({one.dataset: one for one in found}.values())


def _caveats(evaluation: Evaluation, checkpoint: Checkpoint | None) -> list[str]:
    caveats = []
    if not evaluation.is_complete:
        caveats.append("the evaluation is unfinished, so its figures cover only the episodes run so far.")
    if uneven := [suite for suite in evaluation.suites if not evaluation.is_balanced(suite)]:
        caveats.append(f"{evaluation.subject(uneven[0])} were not run equally often, so compare them task by task.")
    if crashes := evaluation.crashes:
        caveats.append(
            f"the simulator crashed in {len(crashes)} episodes, which count as neither success nor failure. "
            f"The first: {crashes[0].crash}"
        )
    if checkpoint is not None and checkpoint.step > evaluation.step:
        caveats.append(f"this is step {evaluation.step}, and the run has reached step {checkpoint.step}.")
    if not evaluation.stand_in and any(suite.startswith("libero") for suite in evaluation.suites):
        batch_size = checkpoint.config.batch_size if checkpoint else None
        caveats.append(comparison_note(batch_size, evaluation.protocol.get("loop", "fast")))
    return caveats
