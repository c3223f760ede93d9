"""The loop of rounds, as the ordinary `robostage` commands that are still to be run.

Nothing is run from here: labelling is another stage, perhaps in another container. tools/improve.sh runs each command
where it belongs, and asks again until none is left.
"""

import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from robostage.core.errors import DatasetError, SettingsError
from robostage.core.files import read_json, write_text
from robostage.core.pairs import MANIFEST
from robostage.train.checkpoint import STATISTICS_FILE, Checkpoint
from robostage.train.configs import get_config
from robostage.train.flags import changes_from, parse_run_flags, resolve_run
from robostage.train.improve.layout import (
    ARMS_WITHOUT_ROLLOUTS,
    SAMPLE_CONFIG,
    SPEEDS_TAG,
    START,
    SUCCESS_COLUMN,
    Layout,
    policy_name,
)
from robostage.train.improve.results import chosen_round

_SAMPLE_SPEEDS = "0.75,1,1.5"
_FILMED_STARTS = 3
_WHOLE_ROLLOUTS = 100_000  # a segment longer than any rollout
_WARMUP_PARTS = 20
_SLOWER_TO_PREFER = 10  # than the starting run, since the preference loss has no term that holds the policy to the data
_CHUNKS_FOR_A_SEGMENT = 4


@dataclass(frozen=True)
class Step:
    name: str
    stage: Literal["train", "pbrl"]
    arguments: tuple[str, ...]  # of `robostage`


def remaining_steps(layout: Layout) -> list[Step]:
    """Those that can be named now, in order. More may follow from their results, so ask until there are none."""
    settings = layout.settings
    if settings.policy is None and not layout.is_trained(START, get_config(SAMPLE_CONFIG).num_train_steps):
        flags = {"exp-name": START, "project-root": layout.root, "data.online-sliding-speeds": _SAMPLE_SPEEDS}
        return [_step("train-start", "train run", flags, SAMPLE_CONFIG, "--data.no-augment", "--no-wandb-enabled")]
    planner = _Planner(layout)
    steps = planner.evaluate(START)
    for number in range(1, settings.rounds + 1):
        for arm in settings.arms:
            steps += planner.round(arm, number)
    return list(dict.fromkeys(steps)) or planner.measure_speeds()


def _step(name: str, command: str, flags: Mapping[str, object], *more: str) -> Step:
    words = [f"--{flag}={value}" for flag, value in flags.items() if value is not None]
    return Step(name, "pbrl" if command.startswith("pbrl") else "train", (*command.split(), *words, *more))


def _split(text: str, flag: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise SettingsError(f"{flag} cannot be split into words: {error}.", "Close its quotes.") from error


def _without_pair_flags(words: list[str]) -> list[str]:
    kept, flag = [], ""
    for word in words:
        flag = word if word.startswith("--") else flag
        if not flag.startswith("--pairs."):
            kept.append(word)
    return kept


class _Planner:
    """Each method gives the steps of its part that are not finished."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._settings, self._start = layout, layout.settings, Checkpoint.open(layout.start)
        self._config = self._start.config
        self._tasks = ",".join(layout.settings.tasks or ()) or None
        self._train_args = _split(layout.settings.train_args, "--train-args")
        self._label_args = _split(layout.settings.label_args, "--label-args")
        given = parse_run_flags(self._train_args)
        if "num_train_steps" in given["changes"] or given["options"].keys() & {"exp_name", "project_root", "overwrite"}:
            raise SettingsError(
                "--train-args sets a run's length, name or folder, or overwrites it, and the loop decides those.",
                "Use --train-steps and --project-root.",
            )
        if "objective" in given["changes"]:
            raise SettingsError("--train-args sets the objective, which differs between arms.", "Use --method.")
        # Every round keeps the starting policy's statistics, wherever those came from.
        statistics = layout.root / "assets" / self._config.name / START / STATISTICS_FILE
        if not statistics.exists():
            write_text(statistics, self._start.norm_stats_path.read_text(encoding="utf-8"))

    def round(self, arm: str, number: int) -> list[Step]:
        policy = policy_name(arm, number)
        self._require_same_rollouts(arm, number)
        if self._layout.is_trained(policy, self._settings.train_steps):
            return self.evaluate(policy)
        return [*self._label(arm, number), self._train(arm, number), *self.evaluate(policy)]

    def evaluate(self, policy: str) -> list[Step]:
        """One evaluation holds both sets: first the reported starts, and then those for choosing."""
        settings = self._settings
        is_filmed = policy == START or policy.startswith(f"{settings.method}-")
        videos = min(_FILMED_STARTS, settings.starts) * is_filmed
        flags = {"speeds": 1, "starts": settings.starts + settings.selection_starts, "videos": videos}
        return self._evaluation(policy, policy, flags)

    def measure_speeds(self) -> list[Step]:
        settings = self._settings
        if settings.rollouts or not settings.speed_starts or len(self._config.eval_speeds) < 2:
            return []
        policy = policy_name(settings.method, chosen_round(self._layout, settings.method))
        return self._evaluation(policy, policy + SPEEDS_TAG, {"starts": settings.speed_starts, "videos": 0})

    def _evaluation(self, policy: str, tag: str, flags: dict[str, int]) -> list[Step]:
        if self._settings.rollouts or self._layout.evaluation(tag) is not None:
            return []
        where = {"checkpoint": self._layout.run(policy), "project-root": self._layout.root, "tag": tag}
        protocol = {"tasks": self._tasks, "seed": self._settings.start_seed}
        return [_step(f"eval-{tag}", "train eval", {**where, **protocol, **flags})]

    def _seed(self, number: int) -> int:
        return 1000 * self._settings.seed + number

    def _record(self, arm: str, number: int) -> list[Step]:
        settings, folder = self._settings, self._layout.rollouts(arm, number)
        if settings.rollouts or arm in ARMS_WITHOUT_ROLLOUTS or (folder / "meta/info.json").exists():
            return []
        flags = {
            "checkpoint": self._layout.run(policy_name(arm, number - 1)),
            "output-dir": folder,
            "tasks": self._tasks,
            "starts": settings.record_starts,
            "repeats": settings.repeats,
            "first-start": max(settings.starts + settings.selection_starts, settings.speed_starts),
            "noise": settings.noise,
            "steps": settings.rollout_steps,
            "seed": self._seed(number),
        }
        # Compression changes much of a picture as small as the tiny model's.
        return [_step(f"record-{folder.name}", "train record", flags, *["--no-video"] * self._start.stand_in)]

    def _label(self, arm: str, number: int) -> list[Step]:
        settings, steps = self._settings, []
        for folder, datasets in self._layout.pairs(arm, number).items():
            if (folder / MANIFEST).exists():
                continue
            flags: dict[str, object] = {
                **{f"dataset-{side}": dataset for side, dataset in enumerate(datasets, 1)},
                "output-dir": folder,
                "sequence-length": settings.segment_steps or _WHOLE_ROLLOUTS,
                "num-queries": settings.pairs,
                "keep": settings.keep,
                "seed": self._seed(number),
            }
            more: list[str] = []
            if arm == "successes":
                flags |= {"reward-key": SUCCESS_COLUMN, "sequence-length": _WHOLE_ROLLOUTS, "gamma": 1, "keep": 1}
            elif arm == "rewards":
                flags |= {"reward-target": "gain"}
            else:
                encoding = {"feature-extractor": settings.encoder, "frame-stride": settings.frame_stride}
                flags |= {"expert": self._layout.demonstrations, **encoding}
                more = self._label_args
            steps += [*self._record(arm, number), _step(f"label-{folder.name}", "pbrl build", flags, *more)]
        return steps

    def _train(self, arm: str, number: int) -> Step:
        layout, settings, config = self._layout, self._settings, self._config
        preset = config.preset_name
        # The starting policy may itself come from a loop, whose pairs are no part of this one.
        own = config.updated({"objective": None, "pairs": get_config(preset).pairs, "data": {"shared_prefix": False}})
        folders = [str(folder) for past in range(1, number + 1) for folder in layout.pairs(arm, past)]
        resolved = changes_from(get_config(preset).to_dict(), own.to_dict())
        prefers, policy = layout.prefers(arm), policy_name(arm, number)
        if folders:  # not as flags, which would split a path at its commas
            resolved |= {"pairs": {"folders": folders}, "objective": "preference" if prefers else "clone_winners"}
        pairs_in_a_batch = max(config.batch_size // (2 * _CHUNKS_FOR_A_SEGMENT), min(config.batch_size, 8))
        flags = {
            "exp-name": policy,
            "project-root": layout.root,
            "pytorch-weight-path": layout.run(policy_name(arm, number - 1)),
            "data.repo-id": layout.demonstrations,
            "data.assets.asset-id": START,
            "pairs.datasets": ",".join(map(str, settings.rollouts[:number])) or None,  # so that a container sees them
            "num-train-steps": settings.train_steps,
            "batch-size": pairs_in_a_batch if prefers else None,
            "pairs.max-chunks": _CHUNKS_FOR_A_SEGMENT if prefers else None,
            "seed": self._seed(number),
            "lr-schedule.peak-lr": config.lr_schedule.peak_lr / (_SLOWER_TO_PREFER if prefers else 1),
            "lr-schedule.warmup-steps": min(config.lr_schedule.warmup_steps, settings.train_steps // _WARMUP_PARTS),
            "lr-schedule.decay-steps": "none",
            "keep-checkpoints": 1,
            "resolved": json.dumps({"config": resolved, "options": {"wandb_enabled": False}}),
        }
        more = self._train_args if folders else _without_pair_flags(self._train_args)
        step = _step(f"train-{policy}", f"train run {preset}", flags, *more)
        resolve_run(preset, **parse_run_flags(step.arguments[3:]))  # a mistake shows now, and not after the recording
        return step

    def _require_same_rollouts(self, arm: str, number: int) -> None:
        if not self._settings.rollouts:
            return
        given = self._layout.rollouts(arm, number)
        if not given.exists():
            raise DatasetError(f"There are no rollouts at {given}: that path does not exist.", "Check its spelling.")
        for manifest in (folder / MANIFEST for folder in self._layout.pairs(arm, number)):
            used = Path(read_json(manifest)["pools"][1]["path"]) if manifest.exists() else given
            if not used.resolve().is_relative_to(given.resolve()):
                raise SettingsError(
                    f"Round {number} in {self._layout.root} was labelled on {used}, and --rollouts has {given} for it.",
                    "List every round's rollouts in order, with the new ones last, or choose another --project-root.",
                )
