"""A run's data and the settings that follow from it. Importing this does not import torch, so a refusal is quick.

A run that starts from a published policy for its robot takes over that policy's statistics and settings.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from robostage.core.errors import DatasetError, SettingsError
from robostage.core.labels.file import find_labels
from robostage.core.robot.columns import spell_places
from robostage.core.robot.file import camera_aliases
from robostage.core.robot.matching import OtherRobot, match_robots
from robostage.core.robot.names import match_cameras
from robostage.train.checkpoint import Checkpoint, migrations, run_folder, saved_steps
from robostage.train.checkpoint.files import DESCRIPTION_FILE
from robostage.train.checkpoint.from_openpi import TROSSEN_PROBLEM, is_trossen
from robostage.train.checkpoint.saved import NO_STATISTICS
from robostage.train.configs import TrainConfig
from robostage.train.configs.options import RunOptions
from robostage.train.configs.resolve import as_started, is_chosen, with_settings_of, with_sizes_of
from robostage.train.configs.tiny_targets import fitted_like, fitted_to_targets
from robostage.train.data import DataConfig, Demonstrations, Statistics, statistics_path
from robostage.train.data.assets import is_foreign
from robostage.train.data.conventions import robot_file_of
from robostage.train.data.demonstrations import DatasetCache
from robostage.train.objectives import check_objective

_OWN_STATISTICS = "--data.statistics-from data"


@dataclass(frozen=True)
class RunData:
    """`statistics` are a resumed run's own or its base's, and None where it takes those of its dataset."""

    config: TrainConfig
    demos: Demonstrations
    statistics: Statistics | None = None
    notes: tuple[str, ...] = ()
    resumed: Checkpoint | None = None


def open_run_data(config: TrainConfig, options: RunOptions, datasets: DatasetCache) -> RunData:
    check_objective(config.objective_name)
    run_dir = run_folder(options.project_root, config.name, options.exp_name)
    saved = None if options.overwrite else Checkpoint.newest(run_dir)
    _check_base_path(config, options.pytorch_weight_path, run_dir, is_resumed=saved is not None)
    given, config = config.data, as_started(config, options, saved.config if saved else None)
    config = fitted_like(saved.config, config, options, resumes=True) if saved else config
    own_file = statistics_path(options.project_root, config.name, config.data)
    if config.data.relative_actions is None and is_foreign(own_file):
        config = config.updated({"data": {"relative_actions": False}})  # nothing says that they are of relative ones
    demos = datasets.open(config.data, options.project_root)
    if saved is not None:
        demos, checked = migrations.checked_run(saved.path, demos)
        corrected, notes = migrations.with_corrected_parts(saved.config.data, given, demos)
        notes += checked + _newer_labels(demos)
        if corrected != saved.config.data:
            parts = {name: getattr(corrected, name) for name in ("robot", "action_space", "gripper_columns")}
            config, demos = _with_data(config, options, demos, **parts)
        # A file that the user put there is still compared with the run's, so that it is never ignored in silence.
        is_users = config.data.statistics_from != "base" and not demos.config.excluded and is_foreign(own_file)
        return RunData(config, demos, None if is_users else saved.statistics(), tuple(notes), saved)
    if is_trossen(own_file) and is_foreign(own_file):
        remedy = "Choose another --data.assets.asset-id. If your data is converted as openpi's is, move the file there."
        raise DatasetError(f"{own_file} {TROSSEN_PROBLEM}", remedy)

    path = options.pytorch_weight_path
    base, usual = _base_policy(config, path), config
    if base is not None:
        config = fitted_like(base.config, config, options, resumes=False)
    elif path is None and demos.config.relative_actions:
        config = fitted_to_targets(config, options)
    if config.data != usual.data:
        demos = datasets.open(config.data, options.project_root)
    if base is None:
        is_converted = path and (path / "config.json").exists() and not any(path.glob("policy_*.json"))
        note = f"{path} has no one robot's statistics, so only its weights are used. {NO_STATISTICS}"
        return RunData(config, demos, notes=(note,) if is_converted and config.model.has_published_weights else ())
    # One of our own runs gives more than its weights only when that is asked for.
    adopts = base.published is not None or config.data.statistics_from == "base"
    config = with_sizes_of(base.config, config) if adopts else config
    try:
        config, demos = _in_order_of(
            base, config, options, demos, needs_units=adopts and not config.data.statistics_from
        )
    except OtherRobot as error:
        if config.data.statistics_from == "base":
            raise SettingsError(error.problem, f"Use {_OWN_STATISTICS}.") from None
        own = _with_data(config, options, demos, statistics_from="data") if adopts else (config, demos)
        return RunData(*own, notes=(f"{error.problem} Only its weights are used, with the data's statistics.",))
    return _adopt_policy(base, config, options, demos, own_file) if adopts else RunData(config, demos)


def _newer_labels(demos: Demonstrations) -> list[str]:
    if (file := find_labels(demos.source.path, demos.config.labels)) is None:
        return []
    return [
        f"This run keeps the episodes that it began with, whatever {file} has said since. To go on without some, give "
        "--data.exclude-episodes."
    ]


def _in_order_of(
    base: Checkpoint, config: TrainConfig, options: RunOptions, demos: Demonstrations, *, needs_units: bool
) -> tuple[TrainConfig, Demonstrations]:
    """The data with its joints and cameras in the order that the base has learnt, unless the user chose one."""
    theirs, ours, changes = base.robot(), demos.config.robot, dict[str, object]()
    assert ours is not None
    match = match_robots(replace(theirs, state_low=()), ours, base.path, demos.source.path)
    try:
        if needs_units and match_robots(theirs, ours, base.path, demos.source.path).action.rescales:
            raise SettingsError(f"{demos.source.path} has other units than {base.path}.")
    except SettingsError as error:
        remedy = f"Give {_OWN_STATISTICS} for another robot or other units, or else --data.statistics-from base."
        raise SettingsError(f"The base's statistics may not fit the data. {error.problem}", remedy) from None
    for name, dims, order in (
        ("state_dims", ours.state_dims, match.state),
        ("action_dims", ours.action_dims, match.action),
    ):
        if order.reorders:
            if config.data.gripper_columns or getattr(config.data, name):
                names = ", ".join(theirs.state_names if name == "state_dims" else theirs.action_names)
                raise OtherRobot(f"{base.path} has its joints in another order than the flags give: {names}.")
            changes[name] = tuple(str(dims[place]) for place in order.places)
    aliases, offered = camera_aliases(robot_file_of(demos.config)), demos.config.cameras or ()
    found = (match_cameras(theirs.cameras, each, aliases) for each in (list(demos.source.cameras), offered))
    if not config.data.cameras and (cameras := next(filter(None, found), None)):
        # A base that only gives its weights does not take a camera away.
        changes["cameras"] = (
            cameras
            if base.published or config.data.statistics_from == "base" or set(cameras) == set(offered)
            else offered
        )
    elif not config.data.cameras and (base.published or config.data.statistics_from == "base"):
        raise SettingsError(
            f"{base.path} looks through {', '.join(theirs.cameras)}, and it is not clear which cameras of "
            f"{demos.source.path} those are: it has {', '.join(demos.source.cameras)}.",
            "Name them in that order with --data.cameras.",
        )
    if all(getattr(demos.config, name) == value for name, value in changes.items()):
        return config, demos
    config = config.updated({"data": changes})
    return config, Demonstrations.open(config.data, options.project_root)


def _check_base_path(config: TrainConfig, path: Path | None, run_dir: Path, *, is_resumed: bool) -> None:
    if path is None and config.model.has_published_weights and not is_resumed:
        raise SettingsError(
            f"{config.name} starts from PI0.5's weights, and none were given.",
            "Name their folder with --pytorch-weight-path (for ablate, --pi05-base; for Make, PI05_BASE).",
        )
    if path is not None and path.resolve().is_relative_to(run_dir.resolve()):
        raise SettingsError(
            f"The base weights {path} are inside this run's own folder, where old checkpoints are deleted.",
            "Choose another --exp-name, or drop --pytorch-weight-path to resume.",
        )


def _base_policy(config: TrainConfig, path: Path | None) -> Checkpoint | None:
    if path and (saved_steps(path) or (path / DESCRIPTION_FILE).is_file()):
        return Checkpoint.open(path)
    base = Checkpoint.open_published(path) if path and config.model.has_published_weights else None
    if base is None and config.data.statistics_from == "base":
        raise SettingsError(
            "--data.statistics-from is base, and the run starts from no policy that has statistics.",
            "Name a fine-tuned policy's folder with --pytorch-weight-path, or drop the flag.",
        )
    return base


def _adopt_policy(
    base: Checkpoint, given: TrainConfig, options: RunOptions, demos: Demonstrations, own_file: Path
) -> RunData:
    config, theirs = with_settings_of(base.config, given, options), base.config.data
    wants_own = (
        config.data.norm_source == "retimed"
        or config.data.relative_actions != theirs.relative_actions
        or (is_chosen("data.asset_id", given, options) and own_file.exists())
    )
    source = config.data.statistics_from or ("data" if wants_own else "base")
    # Training frames are uint8, which cannot hold the bars that lerobot 0.4 put around a frame that is not square.
    resize = "lerobot" if config.data.image_resize == "lerobot_0.4" else config.data.image_resize
    unclear = [name for name in ("action_space", "gripper_columns") if getattr(demos.config, name) is None]
    config, demos = _with_data(
        config,
        options,
        demos,
        statistics_from=source,
        image_resize=resize,
        **{name: getattr(theirs, name) for name in unclear},
    )
    if source == "base" and (ours := _origins(demos.config)) != _origins(theirs):
        raise SettingsError(
            f"The statistics of {base.path} are of actions that are relative to the state at "
            f"{spell_places(_origins(theirs)) or 'no place'}. This run's are at {spell_places(ours) or 'no place'}, or "
            "follow other numbers of the state.",
            f"Describe the same targets with --data.robot-file, or give {_OWN_STATISTICS}.",
        )
    return RunData(config, demos, base.statistics() if source == "base" else None, _notes(base, config))


def _with_data(
    config: TrainConfig, options: RunOptions, demos: Demonstrations, **changes: object
) -> tuple[TrainConfig, Demonstrations]:
    names = ("repo_id", "extra_repo_ids", "state_column", "action_column", "cameras", "selection")
    data = config.data.updated({name: getattr(demos.config, name) for name in names} | changes)
    demos = demos.with_config(data)
    return replace(config, data=demos.config), demos


def _origins(data: DataConfig) -> dict[int, int]:
    """The number of the state that each relative number of an action counts from."""
    robot = data.robot
    return (
        {place: robot.matching_state[place] for place in robot.relative_columns}
        if robot and data.relative_actions
        else {}
    )


def _notes(base: Checkpoint, config: TrainConfig) -> tuple[str, ...]:
    notes = [f"The base is a policy for this robot. It has {base.describe()}."]
    if config.data.statistics_from == "base":
        notes.append("The run adopts its statistics, and its other settings where no flag or config file sets them.")
    else:
        notes.append("The run uses the data's statistics. It adopts the settings that no flag or config file sets.")
    pairs = zip(base.config.data.cameras or (), config.data.cameras or (), strict=False)
    if renamed := [f"{ours} for {theirs}" for theirs, ours in pairs if ours != theirs]:
        notes.append(f"Cameras: taking {', '.join(renamed)}.")
    if base.config.data.image_resize == "lerobot_0.4":
        notes.append("Frames that are not square get black bars from now on, as they do since lerobot 0.5.")
    return tuple(notes)
