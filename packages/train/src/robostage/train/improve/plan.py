"""The loop of rounds, as the ordinary `robostage` commands that are still to be run.

Nothing is run from here: labelling is another stage, perhaps in another container. tools/improve.sh runs each command
where it belongs, and asks again until none is left.
"""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from robostage.core import open_dataset
from robostage.core.errors import DatasetError, SettingsError
from robostage.core.files import read_json, write_text
from robostage.core.labels.matching import read_labels
from robostage.core.pairs import MANIFEST, PROGRESS_FILES
from robostage.train.checkpoint import STATISTICS_FILE, Checkpoint, saved_steps
from robostage.train.configs import get_config
from robostage.train.configs.files import Changes
from robostage.train.configs.flags import parse_run_flags
from robostage.train.configs.pairs import PairsConfig
from robostage.train.configs.resolve import handed_over, resolve_config, resolve_options
from robostage.train.configs.rollouts import PATH_SETTINGS, RolloutsConfig
from robostage.train.improve.folder import (
    SAMPLE_CONFIG,
    SPEEDS_TAG,
    START,
    SUCCESS_COLUMN,
    WITHOUT_ROLLOUTS,
    LoopFolder,
    policy_name,
)
from robostage.train.improve.results import chosen_round

_SAMPLE_SPEEDS = "0.75,1,1.5"
_FILMED_STARTS = 3
_WHOLE_ROLLOUTS = 100_000  # a segment longer than any rollout
_WARMUP_PARTS = 20
_PREFERENCE_RATE_SHARE = 0.4  # the preference loss needs a lower learning rate: nothing in it holds to the data
_CHUNKS_FOR_A_SEGMENT = 4


@dataclass(frozen=True)
class Step:
    name: str
    stage: Literal["train", "pbrl"]
    arguments: tuple[str, ...]  # of `robostage`


def remaining_steps(loop: LoopFolder) -> list[Step]:
    """The steps that can be planned now, in order. More may follow from their results, so ask until there are none."""
    settings = loop.settings
    if settings.policy is None and not loop.is_trained(START, get_config(SAMPLE_CONFIG).num_train_steps):
        flags = {"exp-name": START, "project-root": loop.root, "data.online-sliding-speeds": _SAMPLE_SPEEDS}
        return [_step("train-start", "train run", flags, SAMPLE_CONFIG, "--data.no-augment", "--no-wandb-enabled")]
    planner = _Planner(loop)
    steps = planner.evaluate(START)
    for number in range(1, settings.rounds + 1):
        for variant in settings.variants:
            steps += planner.round(variant, number)
    return list(dict.fromkeys(steps)) or planner.measure_speeds()


def _step(name: str, command: str, flags: Mapping[str, object], *more: str) -> Step:
    words = [f"--{flag}={value}" for flag, value in flags.items() if value is not None]
    return Step(name, "pbrl" if command.startswith("pbrl") else "train", (*command.split(), *words, *more))


def _split(text: str, flag: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise SettingsError(f"{flag} cannot be split into words: {error}.", "Close its quotes.") from error


class _Planner:
    """Each method gives the steps of its part that are not finished."""

    def __init__(self, loop: LoopFolder) -> None:
        self._loop, self._settings, self._start = loop, loop.settings, Checkpoint.open(loop.start)
        self._config = self._start.config
        self._tasks = ",".join(loop.settings.tasks or ()) or None
        self._label_args = _split(loop.settings.label_args, "--label-args")
        self._train_flags = given = parse_run_flags(_split(loop.settings.train_args, "--train-args"))
        if "num_train_steps" in given["changes"] or given["options"].keys() & {"exp_name", "project_root", "overwrite"}:
            raise SettingsError(
                "--train-args sets a run's length, name or folder, or overwrites it, and the loop decides those.",
                "Use --train-steps and --project-root.",
            )
        if "objective" in given["changes"]:
            raise SettingsError("--train-args sets the objective, which differs between variants.", "Use --method.")
        # A method that does not read these would otherwise hide a mistake in them.
        PairsConfig.from_dict(given["changes"].get("pairs", {}))
        # Every round keeps the starting policy's statistics, wherever those came from.
        statistics = loop.root / "assets" / self._config.name / START / STATISTICS_FILE
        if not statistics.exists():
            write_text(statistics, self._start.norm_stats_path.read_text(encoding="utf-8"))

    def round(self, variant: str, number: int) -> list[Step]:
        policy = policy_name(variant, number)
        self._require_same_rollouts(variant, number)
        if self._loop.is_trained(policy, self._settings.train_steps):
            return self.evaluate(policy)
        # Until a round has begun, it takes up any marks that were made since its pairs, or earlier ones, were labelled.
        is_begun = bool(saved_steps(self._loop.run(policy)))
        steps = []
        for past in range(1, number + 1):
            steps += [*self._record(variant, past), *self._label(variant, past, again=not is_begun)]
        return [*steps, self._train(variant, number), *self.evaluate(policy)]

    def evaluate(self, policy: str) -> list[Step]:
        """One evaluation holds both sets: first the reported starts, and then those for choosing."""
        settings = self._settings
        is_filmed = policy == START or policy.startswith(f"{settings.method}-")
        videos = min(_FILMED_STARTS, settings.starts) if is_filmed else 0
        flags = {"speeds": 1, "starts": settings.starts + settings.selection_starts, "videos": videos}
        return self._evaluation(policy, policy, flags)

    def measure_speeds(self) -> list[Step]:
        settings = self._settings
        if settings.rollouts or not settings.speed_starts or len(self._config.eval_speeds) < 2:
            return []
        policy = policy_name(settings.method, chosen_round(self._loop, settings.method))
        return self._evaluation(policy, policy + SPEEDS_TAG, {"starts": settings.speed_starts, "videos": 0})

    def _evaluation(self, policy: str, tag: str, flags: dict[str, int]) -> list[Step]:
        if self._settings.rollouts or self._loop.evaluation(tag) is not None:
            return []
        where = {"checkpoint": self._loop.run(policy), "project-root": self._loop.root, "tag": tag}
        protocol = {"tasks": self._tasks, "seed": self._settings.start_seed}
        return [_step(f"eval-{tag}", "train eval", {**where, **protocol, **flags})]

    def _seed(self, number: int) -> int:
        return 1000 * self._settings.seed + number

    def _record(self, variant: str, number: int) -> list[Step]:
        settings, folder = self._settings, self._loop.rollouts(variant, number)
        if settings.rollouts or variant == WITHOUT_ROLLOUTS or (folder / "meta/info.json").exists():
            return []
        flags = {
            "checkpoint": self._loop.run(policy_name(variant, number - 1)),
            "output-dir": folder,
            "tasks": self._tasks,
            "starts": settings.record_starts,
            "repeats": settings.repeats,
            "first-start": max(settings.starts + settings.selection_starts, settings.speed_starts),
            "noise": settings.noise,
            "steps": settings.rollout_steps,
            "seed": self._seed(number),
        }
        lossless = ["--no-video"] if self._start.stand_in else []  # compression spoils the tiny model's small pictures
        helped = ["--corrections"] if variant == "corrections" else []
        return [_step(f"record-{folder.name}", "train record", flags, *lossless, *helped)]

    def _label(self, variant: str, number: int, *, again: bool) -> list[Step]:
        settings, steps = self._settings, []
        for folder, datasets in self._loop.pairs(variant, number).items():
            labels = [self._config.data.labels if each == self._loop.demonstrations else None for each in datasets]
            if (folder / MANIFEST).exists() and not (again and self._has_new_marks(folder, datasets, labels)):
                continue
            flags: dict[str, object] = {
                **{f"dataset-{side}": dataset for side, dataset in enumerate(datasets, 1)},
                "labels": labels[0],
                "output-dir": folder,
                "sequence-length": settings.segment_steps or _WHOLE_ROLLOUTS,
                "num-queries": settings.pairs,
                "keep": settings.keep,
                "seed": self._seed(number),
            }
            more: list[str] = []
            if variant == "successes":
                flags |= {"reward-key": SUCCESS_COLUMN, "sequence-length": _WHOLE_ROLLOUTS, "gamma": 1, "keep": 1}
            else:
                encoding = {"feature-extractor": settings.encoder, "frame-stride": settings.frame_stride}
                flags |= {"expert": self._loop.demonstrations, **encoding}
                more = self._label_args
            steps += [_step(f"label-{folder.name}", "pbrl build", flags, *more)]
        return steps

    def _has_new_marks(self, folder: Path, datasets: Sequence[Path], labels: Sequence[str | None]) -> bool:
        if any(word.startswith("--labels") for word in self._label_args) or not all(map(Path.exists, datasets)):
            return False
        now = [read_labels(open_dataset(path), file) for path, file in zip(datasets, labels, strict=True)]
        pools = read_json(folder / MANIFEST)["pools"]
        return any(
            pool.get("labels") != (each.file and each.fingerprint()) for pool, each in zip(pools, now, strict=False)
        )

    def _train(self, variant: str, number: int) -> Step:
        loop, settings, start = self._loop, self._settings, self._config
        prefers, policy, schedule = variant == "preference", policy_name(variant, number), start.lr_schedule
        own: Changes = {
            # The starting policy may itself come from a loop, whose pairs and rollouts are no part of this one.
            "objective": None,
            "pairs": PairsConfig().to_dict(),
            "rollouts": RolloutsConfig().to_dict(),
            "data": {"repo_id": str(loop.demonstrations), "asset_id": START, "shared_prefix": False, "selection": None},
            "num_train_steps": settings.train_steps,
            "seed": self._seed(number),
            "lr_schedule": {
                "peak_lr": schedule.peak_lr * (_PREFERENCE_RATE_SHARE if prefers else 1),
                "warmup_steps": min(schedule.warmup_steps, settings.train_steps // _WARMUP_PARTS),
                "decay_steps": None,
            },
        }
        given = dict(self._train_flags["changes"])
        if variant in ("best_tries", "advantage", "corrections"):
            own["objective"] = "clone_rollouts"
            own["rollouts"] |= self._rollouts(variant, number)
            # So that one flag sets it for the method and all its controls.
            if "demonstration_share" in given.get("pairs", {}):
                own["rollouts"]["demonstration_share"] = given["pairs"]["demonstration_share"]
        elif folders := [str(folder) for past in range(1, number + 1) for folder in loop.pairs(variant, past)]:
            own["objective"] = "preference" if prefers else "clone_winners"
            own["pairs"] |= {"folders": folders, "datasets": list(map(str, settings.rollouts[:number]))}
        if not own["pairs"]["folders"]:
            given.pop("pairs", None)
        if own["objective"] != "clone_rollouts":
            given.pop("rollouts", None)
        if prefers:
            own["batch_size"] = max(start.batch_size // (2 * _CHUNKS_FOR_A_SEGMENT), min(start.batch_size, 8))
            own["pairs"]["max_chunks"] = _CHUNKS_FOR_A_SEGMENT
        launch = {
            "exp_name": policy,
            "project_root": loop.root,
            "pytorch_weight_path": loop.run(policy_name(variant, number - 1)),
            "keep_checkpoints": 1,
            "wandb_enabled": False,
        }
        config = resolve_config(start, own, given)
        options = resolve_options(launch | self._train_flags["options"], own, given)
        # The paths are also given as flags, since those decide what a container sees.
        flags = {
            "project-root": options.project_root,
            "pytorch-weight-path": options.pytorch_weight_path,
            "tokenizer": options.tokenizer,
            "data.repo-id": config.data.repo_id,
            "data.robot-file": config.data.robot_file,
            "data.labels": config.data.labels,
            "data.auto.profile": config.data.auto.profile,
            "data.extra-repo-ids": ",".join(config.data.extra_repo_ids) or None,
            "pairs.datasets": ",".join(config.pairs.datasets) or None,
            **{
                f"rollouts.{name}": ",".join(getattr(config.rollouts, name)) or None
                for name in PATH_SETTINGS
                if settings.rollouts
            },
            "resolved": json.dumps(handed_over(config, options)),
        }
        return _step(f"train-{policy}", f"train run {config.preset_name}", flags)

    def _rollouts(self, variant: str, number: int) -> dict[str, object]:
        """All rounds' rollouts so far, as the settings of `clone_rollouts`."""
        loop, given = self._loop, self._settings.progress
        scored = [past for past in range(1, self._settings.rounds + 1) if loop.is_scored(variant, past)]
        if given and (len(given) != len(scored) or not all(map(Path.is_file, given))):
            raise SettingsError(
                f"--progress is {', '.join(map(str, given))}, and {len(scored)} of --rollouts have no corrections.",
                "Give an existing file for each of those, in the same order.",
            )
        scored = [past for past in scored if past <= number]
        ours = (folder / PROGRESS_FILES[0] for past in scored for folder in loop.pairs(variant, past))
        return {
            "datasets": [str(loop.rollouts(variant, past)) for past in scored],
            "progress": list(map(str, given[: len(scored)] or ours)),
            "corrections": [str(loop.rollouts(variant, past)) for past in range(1, number + 1) if past not in scored],
            "selection": "advantage" if variant == "advantage" else "best_tries",
        }

    def _require_same_rollouts(self, variant: str, number: int) -> None:
        if not self._settings.rollouts:
            return
        given = self._loop.rollouts(variant, number)
        if not given.exists():
            raise DatasetError(f"There are no rollouts at {given}: that path does not exist.", "Check its spelling.")
        for manifest in (folder / MANIFEST for folder in self._loop.pairs(variant, number)):
            used = Path(read_json(manifest)["pools"][1]["path"]) if manifest.exists() else given
            if not used.resolve().is_relative_to(given.resolve()):
                raise SettingsError(
                    f"Round {number} in {self._loop.root} was labelled on {used}, and --rollouts has {given} for it.",
                    "List every round's rollouts in order, with the new ones last, or choose another --project-root.",
                )
