"""Everything that `train` does for files of earlier releases. Each reader passes what it has read through here."""

import json
import math
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from robostage.core.errors import DatasetError, RobostageError
from robostage.core.files import read_json, read_json_lines, write_json, write_text
from robostage.core.fingerprints import fingerprint
from robostage.core.labels.file import NO_LABELS
from robostage.core.progress import say
from robostage.core.retime.settings import STOCK_ACTION_LIMIT, RetimeSettings
from robostage.core.robot.description import Robot
from robostage.train.checkpoint.files import EPISODES_FILE, FORMAT_VERSION
from robostage.train.data.config import DataConfig

if TYPE_CHECKING:
    from robostage.train.data import Demonstrations

type Stored = dict[str, Any]

_FOUND_IN_THE_DATA = ("robot", "action_space", "gripper_columns")
_DARKENED_SUITE = "libero_object"


def checkpoint_description(stored: Stored) -> Stored:
    """A checkpoint.json in today's form. `from_first_release` marks a run that has yet to be corrected."""
    config = stored["config"]
    data = {"relative_actions": False, "tracking_lag": 1, "selection": {"is_checked": False}} | config["data"]
    is_first = data.pop("version", 1 if stored["format_version"] == 1 else 2) == 1
    if is_first and data.get("split_seed") is None:
        data["split_seed"] = config["seed"]  # the training seed chose the held-out episodes
    if data.get("robot"):
        data["robot"] = {"matching_state" if key == "followers" else key: value for key, value in data["robot"].items()}
    return stored | {"config": config | {"data": data}, "from_first_release": is_first}


def corrected_run(data: DataConfig, digests: Stored, demos: "Demonstrations") -> tuple[DataConfig, Stored, list[str]]:
    """The data settings and the dataset's digests of a run of the first release, as they would be recorded today.

    The third result tells the user what that release got wrong for this data. The rest of the run gets it right.
    """
    from robostage.train.data.reading import prompt_of

    found, notes = demos.fingerprint(), []
    if "pictures" not in digests:  # it had no digest of the videos, and its digest of the files counted depth
        digests = digests | {name: found[name] for name in ("pictures", "files")}
    if digests["prompts"] != found["prompts"]:
        listed = [prompt_of(demos.handle(one.number).listed_task, demos.config) for one in demos.episodes]
        if digests["prompts"] == fingerprint(listed):
            digests = digests | {"prompts": found["prompts"]}
            notes.append("took its prompts from the list of episodes, and now takes them from the task table")
    filled = {name: getattr(demos.config, name) for name in _FOUND_IN_THE_DATA if getattr(data, name) is None}
    if data.action_space == "absolute" and data.action_limit == STOCK_ACTION_LIMIT:
        filled["action_limit"] = demos.config.action_limit  # LIBERO's limit on deltas was applied to targets too
    if data.retimes and _retimes_differently(data.retime_settings(), demos):
        notes.append("retimed its grippers, rotations or targets wrongly, and now retimes them correctly")
    return replace(data, **filled), digests, [f"Corrected: this run began in release 0.1, which {n}." for n in notes]


def checked_run(saved: Path, demos: "Demonstrations") -> tuple["Demonstrations", list[str]]:
    """The data of a run that began before there were checks, less the episodes whose cameras have certain faults."""
    from robostage.train.data import Demonstrations

    if demos.config.selection is None or demos.config.selection.is_checked:
        return demos, []
    if not (saved / EPISODES_FILE).is_file():
        return demos, []  # the first release did not record its episodes, so none can be left out
    checked = Demonstrations.open(replace(demos.config, selection=None, labels=NO_LABELS), demos.project_root)
    if checked.config.excluded == demos.config.excluded:
        return demos, []
    checked = replace(checked, config=replace(checked.config, labels=demos.config.labels))
    return checked, [
        "Corrected: an earlier release trained this run on episodes with faulty cameras. They are left out."
    ]


def has_guessed_parts(data: DataConfig) -> bool:
    """Whether an earlier release chose the parts by which a run is retimed, and they can still change.

    Relative targets keep the parts that the weights have learnt to count from.
    """
    return bool(
        data.robot and data.robot.parts and not data.robot.motions and data.retimes and not data.relative_actions
    )


def with_corrected_parts(data: DataConfig, given: DataConfig, demos: "Demonstrations") -> tuple[DataConfig, list[str]]:
    """The data settings of a run that an earlier release began, if that took a gripper or a switch for a joint.

    `given` are the launch's own settings.
    """
    from robostage.train.data.conventions import read_robot

    old = data.robot
    if old is None or not has_guessed_parts(data):
        return data, []
    told = replace(demos.config, action_space=given.action_space, gripper_columns=given.gripper_columns)
    reading = read_robot(told, demos.recording(), demos.source)
    new = reading.robot
    if new.meaning()["parts"] == old.meaning()["parts"]:
        return data, []
    if reading.doubts:
        note = (
            f"This run goes on with the parts that an earlier release guessed: {old.describe()}. The numbers suggest: "
        )
        return data, [f"{note}{new.describe()}. If that is right, give them with --data.robot-file."]
    note = f"Corrected: an earlier release took the parts to be {old.describe()}. They are {new.describe()}."
    return replace(data, robot=new, action_space=new.action_space, gripper_columns=new.gripper_columns), [note]


def measured_again(data: DataConfig, digest: str | None, dataset: str | Path | None) -> Robot | None:
    """The robot of a checkpoint from before its steps were measured, if the demonstrations can still be read.

    They are at `dataset`, or else where the checkpoint says.
    """
    from robostage.train.data import Demonstrations

    try:
        unretimed = {"online_sliding_speeds": (), "speed_range": None, "norm_speeds": None}
        demos = Demonstrations.open(data.updated(unretimed | {"repo_id": dataset or data.repo_id}))
        if demos.columns_fingerprint() != digest:
            raise DatasetError(f"{demos.source.path} is not the data that was trained on.", "Name that with --repo-id.")
    except RobostageError:
        if dataset:
            raise
        return None
    return demos.config.robot


def record_robot(file: Path, robot: Robot) -> None:
    """Rewrite an export's checkpoint.json in today's form, with the robot's measured steps."""
    stored = checkpoint_description(read_json(file))
    del stored["from_first_release"]
    stored["config"]["data"]["robot"] = robot.to_dict()
    write_json(file, stored | {"format_version": FORMAT_VERSION})


def _retimes_differently(first: RetimeSettings, demos: "Demonstrations") -> bool:
    from robostage.train.retime import Retimer

    # With a threshold of its own, retiming copies grippers and blends rotations as plain numbers, as that release did.
    both = replace(first, switch_threshold=math.nextafter(first.switch_threshold, 0)), demos.config.retime_settings()
    for episode in demos.episodes:
        for speed in {min(demos.config.speeds), max(demos.config.speeds)}:
            old, new = (Retimer(episode.actions, each).episode(speed, episode.number).actions for each in both)
            if old.shape != new.shape or not np.allclose(old, new, atol=1e-5):
                return True
    return False


def export_notes(stored: Stored) -> Stored:
    """An export's robostage.json in today's form. Earlier ones summed up the settings, and did not list them."""
    model = {"speed_integration": stored["speed_integration"]}
    limit = STOCK_ACTION_LIMIT if stored["controller"] == "stock" else None
    data = {"online_sliding_speeds": stored["speeds"], "action_limit": limit}
    data |= {"image_resize": "robostage", "prompt_state_width": 0}
    return stored | {"model": model | stored.get("model", {}), "data": data | stored.get("data", {})}


def retime_settings(stored: Mapping[str, Any]) -> RetimeSettings:
    """Those in a replay.json."""
    return RetimeSettings(**{name: value for name, value in stored.items() if name != "raw_switches"})


def evaluation_protocol(stored: Stored) -> Stored:
    return {"loop": "fast"} | stored


def set_aside_darkened_episodes(protocol: Stored, episodes: Path, summary: Path) -> None:
    """The first release, which recorded no loop, drew LIBERO-Object too dark. Those episodes are run again."""
    records = [] if "loop" in protocol else read_json_lines(episodes, growing=True)
    sound = [record for record in records if not record["task"].startswith(f"{_DARKENED_SUITE}:")]
    if len(sound) < len(records):
        kept = shutil.copyfile(episodes, episodes.with_name(f"darkened-{episodes.name}"))
        summary.unlink(missing_ok=True)
        write_text(episodes, "".join(json.dumps(record) + "\n" for record in sound))
        say(f"The earlier episodes of {_DARKENED_SUITE} were drawn too dark, and no longer count. {kept} has them.")
