from pathlib import Path
from typing import Any, get_args

import click

from robostage.core import cli
from robostage.core.errors import SettingsError
from robostage.core.flags import settings_flags
from robostage.core.labels.settings import LABELS_HELP, LEAVE_OUT_HELP, LeftOut
from robostage.pbrl.settings import COMMAND_ENCODER, PUBLISHED_MARGIN, PairSettings, VideoSettings

_PATH = click.Path(path_type=Path)
_DO_NOT_IMPLY_VIDEO = ("camera", "device", "cache_dir")


@cli.command("build")
@click.option("--dataset-1", "--dataset-1-path", type=_PATH, required=True, help="The first pool: demonstrations.")
@click.option("--dataset-2", "--dataset-2-path", type=_PATH, help="The second pool: rollouts.  [default: dataset 1]")
@click.option("--expert", "--dataset-expert-path", type=_PATH, help="Where references come from.  [default: dataset 1]")
@click.option("--output-dir", type=_PATH, required=True, help="The folder to write.")
@click.option("--overwrite", is_flag=True, help="Replace pairs that were built there with other settings.")
@settings_flags(PairSettings, "pair_flags")
@click.option(
    "--pseudo-preference/--no-pseudo-preference",
    default=None,
    help="Take votes from video, not rewards. Naming a scorer, a target, an encoder or references implies it.",
)
@settings_flags(VideoSettings, "video_flags")
@click.option("--episodes-1", type=cli.EpisodeList(), help="Read only these episodes of dataset 1, such as 0-39.")
@click.option("--episodes-2", type=cli.EpisodeList(), help="The same for dataset 2.")
@click.option("--expert-episodes", type=cli.EpisodeList(), help="The same for the references' dataset.")
@click.option("--obs-keys", type=cli.ValueList(), help="Columns to join into obs.  [default: obs, else the state]")
@click.option("--obs-keys-2", type=cli.ValueList(), help="The same for dataset 2.  [default: --obs-keys]")
@click.option("--action-key", help="The column of actions, if it has no usual name.")
@click.option("--reward-key", help="The column of rewards, if it has no usual name.")
@click.option(
    "--abs-action/--no-abs-action",
    help="Actions of 7 numbers an arm are absolute poses: give them 6-D rotations. Otherwise they are kept as stored.",
)
@click.option("--labels", "--labels-1", help=f"For dataset 1: {LABELS_HELP.lower()}  [default: its own, if it has any]")
@click.option("--labels-2", help="The same for dataset 2.")
@click.option(
    "--leave-out", type=cli.ValueList(click.Choice(get_args(LeftOut.__value__))), default="faults", help=LEAVE_OUT_HELP
)
@click.option("--task-name", default="", help="A name for the manifest and the report.")
@click.option("--dense-reward/--no-dense-reward", expose_value=False, help="Accepted, and has no effect.")
def command(pair_flags: dict[str, Any], video_flags: dict[str, Any], **flags: Any) -> None:
    """Draw pairs of segments from two pools, label them from rewards or from video, and save them."""
    _settings(pair_flags, video_flags, flags)  # so that a mistake in them is found before any data is read

    from robostage.pbrl.episodes.buffers import ReplayBuffer
    from robostage.pbrl.report.summary import summary
    from robostage.pbrl.saving.build import build_pairs

    columns = {name: flags[name] for name in ("obs_keys", "action_key", "reward_key", "abs_action")}
    checks = {"leave_out": flags["leave_out"], "camera": video_flags.get("camera")}
    pool_1 = ReplayBuffer.open(
        flags["dataset_1"], episodes=flags["episodes_1"], labels=flags["labels"], **columns, **checks
    )
    pool_2 = expert = None
    if flags["dataset_2"] or flags["episodes_2"] or flags["obs_keys_2"]:
        pool_2 = ReplayBuffer.open(
            flags["dataset_2"] or flags["dataset_1"],
            episodes=flags["episodes_2"] or (None if flags["dataset_2"] else flags["episodes_1"]),
            labels=flags["labels_2"] or (None if flags["dataset_2"] else flags["labels"]),
            **checks,
            **columns | {"obs_keys": flags["obs_keys_2"] or flags["obs_keys"]},
        )
    if flags["expert"] or flags["expert_episodes"]:
        path = flags["expert"] or flags["dataset_1"]
        labels = flags["labels"] if path == flags["dataset_1"] else None
        expert = ReplayBuffer.of_videos(path, flags["expert_episodes"], labels=labels, **checks)
    if flags["pseudo_preference"] is None and not all(pool.has_columns for pool in (pool_1, pool_2) if pool):
        flags["pseudo_preference"] = True  # a folder of videos has nothing else to be labelled from
    settings, video = _settings(pair_flags, _with_encoder_and_scorer(video_flags, flags), flags)
    manifest = build_pairs(
        flags["output_dir"],
        pool_1,
        pool_2,
        expert=expert,
        settings=settings,
        video=video,
        task_name=flags["task_name"],
        overwrite=flags["overwrite"],
    )
    warnings = [f"Warning: {warning}" for warning in manifest.get("warnings", ())]
    click.echo("\n".join([*summary(manifest), *warnings, f"The preference dataset is in {flags['output_dir']}."]))


def _is_from_video(video: dict[str, Any], flags: dict[str, Any]) -> bool:
    given = [name for name, value in video.items() if name not in _DO_NOT_IMPLY_VIDEO and value is not False]
    given += [name for name in ("expert", "expert_episodes") if flags[name]]
    if given and flags["pseudo_preference"] is False:
        raise SettingsError(
            f"--{given[0].replace('_', '-')} is for votes from video, which --no-pseudo-preference rules out.",
            "Drop one of the two.",
        )
    return bool(given or flags["pseudo_preference"])


def _with_encoder_and_scorer(video: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """Fill in an encoder and a scorer that no flag names, from the finished build in the folder or by default."""
    from robostage.pbrl.saving.storage import recorded_video

    if not _is_from_video(video, flags):
        return video
    # With --published or a file of weights, the settings' own default applies. That is R3M, which PGPG uses.
    defaults = {} if video.get("published") or video.get("encoder_weights") else {"feature_extractor": COMMAND_ENCODER}
    recorded = {} if flags["overwrite"] else recorded_video(flags["output_dir"].expanduser())
    if recorded:
        defaults["feature_extractor"] = recorded["feature_extractor"]
        if not video.get("published"):
            defaults["scorer"] = recorded["scorer"]
    return defaults | video


def _settings(
    pairs: dict[str, Any], video: dict[str, Any], flags: dict[str, Any]
) -> tuple[PairSettings, VideoSettings | None]:
    """Fill in the defaults that depend on other flags."""
    if not _is_from_video(video, flags):
        return PairSettings(**pairs), None
    if video.get("published"):
        video = {"scorer": "orca"} | video
        if pairs.get("keep") is None:
            pairs = {"seg_margin": PUBLISHED_MARGIN} | pairs
    if pairs.get("seg_margin") is not None:
        pairs = {"min_progress": 0.0} | pairs
    return PairSettings(**pairs), VideoSettings(**video)
