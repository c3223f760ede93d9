import dataclasses
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from robostage.core import cli
from robostage.core.errors import SettingsError
from robostage.pbrl.settings import (
    DEFAULT_KEEP,
    NAMED_ENCODERS,
    PUBLISHED_MARGIN,
    SCORERS,
    TARGETS,
    PairSettings,
    VideoSettings,
)

_PATH = click.Path(path_type=Path)
_VIDEO_ONLY = (
    "expert",
    "scorer",
    "target",
    "feature_extractor",
    "encoder_weights",
    "context_num",
    "n_demos_for_preference",
    "published",
)


@cli.command("build")
@click.option("--dataset-1", "--dataset-1-path", type=_PATH, required=True, help="The first pool: demonstrations.")
@click.option("--dataset-2", "--dataset-2-path", type=_PATH, help="The second pool: rollouts.  [default: dataset 1]")
@click.option("--expert", "--dataset-expert-path", type=_PATH, help="Where references come from.  [default: dataset 1]")
@click.option("--output-dir", type=_PATH, required=True, help="The folder to write.")
@click.option("--overwrite", is_flag=True, help="Replace pairs that were built there with other settings.")
@click.option("--sequence-length", default=PairSettings.sequence_length, help="Steps in a segment.")
@click.option("--num-queries", default=PairSettings.num_queries, help="Pairs to draw.")
@click.option("--gamma", default=PairSettings.gamma, help="The discount within a segment.")
@click.option("--seed", default=PairSettings.seed, help="Seeds the drawing of pairs.")
@click.option("--val-ratio-data1", default=0.0, help="The share of pool 1, from its end, to hold out.")
@click.option("--val-ratio-data2", default=0.0, help="The same for pool 2.")
@click.option("--same-task/--any-task", default=True, help="Pair, and choose references, within each task text.")
@click.option("--keep", type=float, help=f"Keep this share, the clearest first.  [default: {DEFAULT_KEEP} from video]")
@click.option("--seg-margin", type=float, help="In place of --keep: keep pairs whose scores differ by more than this.")
@click.option("--min-progress", type=float, help="Drop pairs with both scores under this.  [default: 0 with a margin]")
@click.option(
    "--pseudo-preference/--no-pseudo-preference",
    default=None,
    help="Take votes from video, not rewards. Naming a scorer, a target, an encoder or references implies it.",
)
@click.option("--scorer", type=click.Choice(SCORERS), default=VideoSettings.scorer, help="How progress is judged.")
@click.option(
    "--target",
    type=click.Choice(TARGETS),
    default=VideoSettings.target,
    help="Prefer the segment that advances more (gain), or that is further along (level).",
)
@click.option(
    "--feature-extractor", default=VideoSettings.feature_extractor, help=f"{', '.join(NAMED_ENCODERS)} or timm:<name>."
)
@click.option("--encoder-weights", type=_PATH, help="A local file with that encoder's weights.")
@click.option("--context-num", default=VideoSettings.context_num, help="Frames that are matched at once.")
@click.option("--n-demos-for-preference", default=VideoSettings.n_demos_for_preference, help="References for a task.")
@click.option(
    "--published", is_flag=True, help=f"Label as PGPG's code does: its habits, orca, a margin of {PUBLISHED_MARGIN}."
)
@click.option("--camera", help="The camera to score.  [default: videos beside the dataset, else the agent view]")
@click.option("--gpu-device", "--device", "device", default="auto", help="auto, cpu or cuda:<number>.")
@click.option("--cache-dir", type=_PATH, help="Where features are kept.  [default: ~/.cache/robostage/pbrl]")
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
def command(**flags: Any) -> None:
    """Draw pairs of segments from two pools, label them from rewards or from video, and save them."""
    settings, video = _settings(flags)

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


def _settings(flags: dict[str, Any]) -> tuple[PairSettings, VideoSettings | None]:
    source_of = click.get_current_context().get_parameter_source
    given = [name for name in (*_VIDEO_ONLY, "expert_episodes") if source_of(name) is not ParameterSource.DEFAULT]
    if given and flags["pseudo_preference"] is False:
        raise SettingsError(
            f"--{given[0].replace('_', '-')} is for votes from video, which --no-pseudo-preference rules out.",
            "Drop one of the two.",
        )
    from_video, flags = bool(given or flags["pseudo_preference"]), dict(flags)
    if flags["published"]:
        flags["scorer"] = flags["scorer"] if "scorer" in given else "orca"
        if flags["keep"] is None and flags["seg_margin"] is None:
            flags["seg_margin"] = PUBLISHED_MARGIN
    if from_video and flags["seg_margin"] is not None and flags["min_progress"] is None:
        flags["min_progress"] = 0.0

    def made(kind: Any) -> Any:
        return kind(**{field.name: flags[field.name] for field in dataclasses.fields(kind)})

    return made(PairSettings), made(VideoSettings) if from_video else None
