import signal
import threading
from pathlib import Path

import click

from robostage.core import cli
from robostage.train.commands._shared import fast_paths_option, tokenizer_option
from robostage.train.model.config import MOST_FLOW_STEPS, STAND_IN


@cli.command("serve")
@click.argument("checkpoint", type=click.Path(path_type=Path))
@click.option("--host", default="127.0.0.1", help="0.0.0.0 lets in anyone who can reach the port, with no password.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 takes any free port.")
@click.option("--device", default="auto", help="auto, cpu, cuda or cuda:<number>.")
@click.option("--seed", type=int, default=0, help="Of the sampling noise.")
@click.option(
    "--max-request-mb", type=click.FloatRange(0, 1000, min_open=True), default=32, help="Larger requests are refused."
)
@click.option(
    "--calibration",
    type=click.Path(dir_okay=False, path_type=Path),
    help="For a track policy: the cameras' calibration, in place of the one in the checkpoint.",
)
@click.option("--max-step", type=float, help="Slow down a chunk that moves further in a step, in the data's units.")
@click.option(
    "--flow-steps",
    type=click.IntRange(1, MOST_FLOW_STEPS),
    help="Euler steps for a chunk. Fewer are quicker, but one gives the mean action. Default: the checkpoint's.",
)
@click.option(
    "--resample-chunks", is_flag=True, help="Tell the policy 1x, and retime its chunks to each request's speed."
)
@fast_paths_option
@tokenizer_option
def command(
    checkpoint: Path,
    host: str,
    port: int,
    device: str,
    seed: int,
    max_request_mb: float,
    calibration: Path | None,
    max_step: float | None,
    flow_steps: int | None,
    resample_chunks: bool,
    fast_paths: bool,
    tokenizer: str | None,
) -> None:
    """Serve CHECKPOINT to openpi's websocket client. Each request may give a speed.

    CHECKPOINT is a run, one of its steps, or the folder of a PI0.5 policy that openpi or lerobot fine-tuned.
    """
    from robostage.core.files import read_json
    from robostage.core.progress import say
    from robostage.train.checkpoint import Checkpoint

    opened = Checkpoint.open(checkpoint, tokenizer=tokenizer)

    from robostage.train.policy import Policy
    from robostage.train.serving.server import PolicyServer, listen
    from robostage.train.tracks import Calibration

    listen(host, port).close()  # A port that is taken should not cost the minute that loading can take.
    cameras = None if calibration is None else Calibration.from_json(read_json(calibration), calibration)
    policy = Policy(
        opened,
        device=device,
        seed=seed,
        calibration=cameras,
        max_step=max_step,
        flow_steps=flow_steps,
        resample_chunks=resample_chunks,
    )
    say("Warming up. On a GPU this takes a few minutes, and --no-fast-paths a few seconds.")
    if names := policy.warm_up(fast_paths=fast_paths):
        say(f"Fast paths: {', '.join(names)}")

    with PolicyServer(policy, host=host, port=port, max_request_mb=max_request_mb) as server:
        stopped = threading.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stopped.set())
        say(f"Policy: {opened.path}, on {policy.device}{f' ({STAND_IN})' if opened.stand_in else ''}")
        if opened.published:
            say(f"It is in {opened.config.name}'s layout, and has {opened.describe()}.")
        say(f"Trained at the speeds {opened.config.data.describe_speeds()}")
        if opened.controller is not None:
            say(f"Controller: {opened.controller}")
        elif opened.config.data.joint_velocities:
            say("Actions: joint velocities, and then the gripper's position. Do not send them as joint positions.")
        elif (robot := opened.config.data.robot) and robot.parts:
            say(f"Actions: {robot.describe()}")
        say(f"Requests need: {', '.join(policy.request_keys)}")
        if not server.is_local:
            say("Warning: other machines can connect, and the server checks no password.")
        click.echo(f"Serving on {server.url}")
        while not stopped.wait(0.5):  # With no timeout, a signal that lands on another thread would go unseen.
            pass
