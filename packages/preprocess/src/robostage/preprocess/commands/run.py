from pathlib import Path
from typing import Any

import click

from robostage.core import cli
from robostage.core.errors import RobostageError
from robostage.preprocess.settings import (
    FITS,
    HUB_SVD,
    LOCAL_SVD,
    PRECISIONS,
    PRESETS,
    ROTATIONS,
    STAND_IN,
    PreprocessSettings,
)

_DEFAULTS = PreprocessSettings  # the class's own values, whose paths are still relative
_PATH = click.Path(path_type=Path)


@cli.command("run")
@click.option(
    "--rlds-dir",
    "--dataset",
    type=_PATH,
    default=_DEFAULTS.rlds_dir,
    help="A folder of RLDS suites, or one RLDS, LeRobot, HDF5 or zarr dataset.",
)
@click.option("--output-dir", type=_PATH, default=_DEFAULTS.output_dir, help="The dataset to make or complete.")
@click.option("--meta-dir", type=_PATH, show_default="OUTPUT_DIR/meta_info", help="Ctrl-World's meta folder.")
@click.option(
    "--svd-path",
    show_default=f"{LOCAL_SVD} if present, else {HUB_SVD}",
    help=f"Stable Video Diffusion as a folder or a Hub name, or '{STAND_IN}' to try the pipeline without weights.",
)
@click.option("--suites", type=cli.ValueList(), show_default="LIBERO's four, else all", help="Suites to convert.")
@click.option("--episodes", type=cli.EpisodeList(), help="Convert only these of each suite, such as 0-39 45.")
@click.option("--name", show_default="the dataset's", help="What the episodes' ids start with.")
@click.option(
    "--cameras",
    type=cli.ValueList(),
    show_default="agent view, wrist view",
    help="One to three cameras, for views 0, 2 and 1 in that order.",
)
@click.option("--state-column", type=cli.ValueList(), help="The state's column, or several to join.")
@click.option("--state-dims", type=cli.ValueList(int), help="Take only these numbers of the state, counting from 0.")
@click.option(
    "--rotation",
    type=click.Choice(ROTATIONS),
    show_default="axis-angle",
    help="How the source writes orientation. Quaternions are x, y, z, w; Euler angles are xyz.",
)
@click.option("--joints-column", help="The column of the seven joint angles.")
@click.option("--instruction", default="", help="The text for episodes that have none.")
@click.option("--fps", type=float, help="The source's rate, if it records none; for --preset and --videos.")
@click.option(
    "--val-ratio", default=_DEFAULTS.val_ratio, help="Share held out of a suite with no val split of its own."
)
@click.option("--fit", type=click.Choice(FITS), default=_DEFAULTS.fit, help="Reach 5:3 by cropping or with black bars.")
@click.option("--frame-stride", type=int, show_default="1", help="Keep one frame in this many.")
@click.option("--down-sample", type=int, show_default="1", help="Pose rows a frame: Ctrl-World's down_sample.")
@click.option(
    "--preset",
    type=click.Choice(PRESETS),
    help="The released checkpoint's convention: 5 Hz, down_sample 3, Euler angles, gripper 0 open to 1 closed.",
)
@click.option(
    "--gripper-range",
    type=cli.ValueList(float),
    metavar="OPEN CLOSED",
    show_default="0.08 0 for two fingers",
    help="The source's gripper values, for --preset droid.",
)
@click.option("--videos", is_flag=True, help="Also write each view as MP4, which Ctrl-World's rollout scripts need.")
@click.option("--seed", default=_DEFAULTS.seed, help="Seeds the posterior noise and the order of samples.")
@click.option("--vae-batch-size", default=_DEFAULTS.vae_batch_size, help="Frames a batch; halved if memory runs out.")
@click.option("--device", default=_DEFAULTS.device, help="auto, cpu, cuda or cuda:N.")
@click.option(
    "--precision",
    type=click.Choice(PRECISIONS),
    default=_DEFAULTS.precision,
    help="auto is half precision on CUDA, if the first batch is within 1% of float32.",
)
@click.option("--compile/--no-compile", default=_DEFAULTS.compile, help="Compile the encoder on CUDA.")
@click.option("--workers", type=int, show_default="a core each, at most 8", help="Decoding threads in each process.")
def command(**flags: Any) -> None:
    """Convert demonstrations into a Ctrl-World dataset.

    Run it again to resume, to repair or to add suites. For several GPUs, run it under `accelerate launch`.
    """
    settings = PreprocessSettings(**flags)

    from robostage.preprocess.processes import leave_group
    from robostage.preprocess.run import IncompleteError, preprocess

    try:
        summary = preprocess(settings)
    except (RobostageError, OSError) as error:
        # Every process has this error. If another failed first, the launcher would kill the one that explains it.
        if not leave_group():
            return
        if isinstance(error, IncompleteError):
            click.echo(error.summary)
        raise
    if leave_group():
        click.echo(summary)
