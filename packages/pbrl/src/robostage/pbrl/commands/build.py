from pathlib import Path
from typing import Any

import click

from robostage.core import cli
from robostage.core.errors import SettingsError
from robostage.core.flags import settings_flags
from robostage.pbrl.settings import PUBLISHED_MARGIN, PairSettings, VideoSettings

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
@click.option("--task-name", default="", help="A name for the manifest and the report.")
@click.option("--dense-reward/--no-dense-reward", expose_value=False, help="Accepted, and has no effect.")
def command(pair_flags: dict[str, Any], video_flags: dict[str, Any], **flags: Any) -> None:
    """Draw pairs of segments from two pools, label them from rewards or from video, and save them."""
    settings, video = _settings(pair_flags, video_flags, flags)

    from robostage.pbrl.buffers import ReplayBuffer
    from robostage.pbrl.build import build_pairs, summary

    columns = {name: flags[name] for name in ("obs_keys", "action_key", "reward_key", "abs_action")}
    pool_1 = ReplayBuffer.open(flags["dataset_1"], episodes=flags["episodes_1"], **columns)
    pool_2 = expert = None
    if flags["dataset_2"] or flags["episodes_2"] or flags["obs_keys_2"]:
        pool_2 = ReplayBuffer.open(
            flags["dataset_2"] or flags["dataset_1"],
            episodes=flags["episodes_2"] or (None if flags["dataset_2"] else flags["episodes_1"]),
            **columns | {"obs_keys": flags["obs_keys_2"] or flags["obs_keys"]},
        )
    if flags["expert"] or flags["expert_episodes"]:
        expert = ReplayBuffer.of_videos(flags["expert"] or flags["dataset_1"], flags["expert_episodes"])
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
    click.echo("\n".join([*summary(manifest), f"The preference dataset is in {flags['output_dir']}."]))


def _settings(
    pairs: dict[str, Any], video: dict[str, Any], flags: dict[str, Any]
) -> tuple[PairSettings, VideoSettings | None]:
    """Fill in the defaults that depend on other flags."""
    given = [name for name, value in video.items() if name not in _DO_NOT_IMPLY_VIDEO and value is not False]
    given += [name for name in ("expert", "expert_episodes") if flags[name]]
    if given and flags["pseudo_preference"] is False:
        raise SettingsError(
            f"--{given[0].replace('_', '-')} is for votes from video, which --no-pseudo-preference rules out.",
            "Drop one of the two.",
        )
    if not (given or flags["pseudo_preference"]):
        return PairSettings(**pairs), None
    if video.get("published"):
        video.setdefault("scorer", "orca")
        if pairs.get("keep") is None:
            pairs.setdefault("seg_margin", PUBLISHED_MARGIN)
    if pairs.get("seg_margin") is not None:
        pairs.setdefault("min_progress", 0.0)
    return PairSettings(**pairs), VideoSettings(**video)
