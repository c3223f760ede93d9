"""A policy in openpi's PyTorch layout: `model.safetensors`, `config.json` and `assets/<asset id>/norm_stats.json`.

openpi keeps the prompt's form, the cameras and the relative actions in its code, and its config.json has only the
horizon and the sizes. So its two published policies are known by their asset id and horizon. For any other, the
user is asked.
"""

from pathlib import Path

from robostage.core.files import read_json
from robostage.core.robot.parts import ActionPart
from robostage.train.checkpoint.files import STATISTICS_FILE, CheckpointError
from robostage.train.checkpoint.published import (
    ONLY_WEIGHTS,
    Changes,
    Notes,
    Published,
    action_settings,
    published_config,
    robot_settings,
    understood,
)
from robostage.train.data.statistics import Statistics

TROSSEN_PROBLEM = (
    "holds openpi's `trossen` statistics. They describe flipped joints, converted grippers and relative targets, so "
    "they do not fit an ALOHA's raw numbers."
)
_LIBERO, _DROID = ("physical-intelligence/libero", 10), ("droid", 15)
_CAMERAS = {_LIBERO: ("image", "wrist_image"), _DROID: ("exterior_image_1_left", "wrist_image_left")}
_STATE_WIDTH, _ACTION_WIDTHS = 8, {_LIBERO[0]: 7, _DROID[0]: 8}
_DROID_PARTS = (ActionPart("joint_velocities", "delta", tuple(range(7))), ActionPart("gripper", "gripper", (7,)))
_MODEL_KEYS = {"action_horizon": "action_horizon", "discrete_state_input": "state_input", "max_token_len": "max_tokens"}


def is_trossen(statistics_file: Path) -> bool:
    return statistics_file.parent.name in ("trossen", "trossen_mobile")


def read_openpi(folder: Path) -> Published | None:
    """None for a base, which has the statistics of no robot or of several."""
    files = list((folder / "assets").rglob(STATISTICS_FILE))
    if len(files) != 1:
        return None
    [file], notes = files, Notes.read(folder)
    if is_trossen(file) and not notes.is_export:
        raise CheckpointError(f"{file} {TROSSEN_PROBLEM}", f"Serve this policy with openpi itself. {ONLY_WEIGHTS}")
    asset_id, statistics = file.parent.relative_to(folder / "assets").as_posix(), Statistics.load(file)
    if asset_id in _ACTION_WIDTHS:
        statistics = Statistics(
            statistics.state.trimmed(_STATE_WIDTH), statistics.actions.trimmed(_ACTION_WIDTHS[asset_id])
        )
    with understood(config_file := folder / "config.json"):
        stored = read_json(config_file) if config_file.exists() else {}
        model = {ours: stored[theirs] for theirs, ours in _MODEL_KEYS.items() if stored.get(theirs) is not None}
        kind = (asset_id, (model | notes.model).get("action_horizon", 0))
        data: Changes = {"image_resize": "openpi"}
        is_known = kind in _CAMERAS and not notes.is_export
    relative = notes.relative_columns
    if is_known:
        model.setdefault("state_input", kind == _DROID)
        data["cameras"] = _CAMERAS[kind]
        # openpi's policies of joint positions have the files of pi05_droid, and only their names tell them apart.
        if relative is None and "jointpos" not in f"{folder.name} {folder.resolve().name}":
            relative = ()
    _require_answers(notes, model | notes.model, data | notes.data, relative is not None)

    with understood(notes.path):
        if is_known and kind == _DROID and not relative and statistics.actions.width == _ACTION_WIDTHS[asset_id]:
            data |= robot_settings(statistics, _DROID_PARTS) | {"joint_velocities": True}
        else:
            data |= action_settings(statistics, relative or ())
    config = published_config("openpi", notes, model, data)
    size = config.model.image_size
    return Published(config, statistics, dict.fromkeys(config.data.cameras or (), (size, size)))


def _require_answers(notes: Notes, model: Changes, data: Changes, knows_relative: bool) -> None:
    unknown: list[str] = []
    example: Changes = {}
    if "action_horizon" not in model:
        unknown.append("how long a chunk is")
        example["model"] = {"action_horizon": 50}
    if "state_input" not in model:
        unknown.append("whether the state is in the prompt")
        example.setdefault("model", {})["state_input"] = True
    if "cameras" not in data:
        unknown.append("which cameras it sees, and in what order")
        example["data"] = {"cameras": ["image", "wrist_image"]}
    if not knows_relative:
        unknown.append("which numbers of an action count from the state (openpi's DeltaActions)")
        example["relative_columns"] = []
    if unknown:
        raise notes.question(
            f"The files of {notes.path.parent} do not tell {', nor '.join(unknown)}.",
            (example, "with the values of the config that trained it"),
        )
