"""Steps a CPU second of our environments beside stock robosuite and LIBERO, on the same actions.

CPU time counts the software renderer's threads, and so gives the rate of one worker among many.
"""

import argparse
import gc
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import hardware, print_table
from robostage.sim import Env, RecordSettings, Start, get_task, make_env
from robostage.sim.recording import record_episode
from robostage.sim.runtime import choose_backend

_CAMERAS = ["agentview", "robot0_eye_in_hand"]


def rate(step: Callable[[np.ndarray], object], actions: np.ndarray) -> float:
    step(actions[0])  # compiles, and uploads meshes
    began = time.process_time()
    for action in actions[1:]:
        step(action)
    return (len(actions) - 1) / (time.process_time() - began)


def our_rate(env: Env, start: Start, actions: np.ndarray, *, looking: bool) -> float:
    with env:
        env.reset(start)
        return rate(lambda action: (env.step(action), looking and env.observe()), actions)


def stock_lift(size: int | None, start: Start) -> Any:
    import robosuite

    env = robosuite.make(
        "Lift",
        robots="Panda",
        controller_configs=robosuite.load_controller_config(default_controller="OSC_POSE"),
        use_camera_obs=bool(size),
        has_offscreen_renderer=bool(size),
        camera_names=_CAMERAS,
        camera_heights=size or 1,
        camera_widths=size or 1,
    )
    env.sim.set_state_from_flattened(np.array(start.state))
    return env


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--libero-assets", type=Path, help="default: libero_assets in ROBOSTAGE_TEST_DATA, if set")
    assets = parser.parse_args().libero_assets
    if assets is None and (data := os.environ.get("ROBOSTAGE_TEST_DATA")):
        assets = Path(data) / "libero_assets"

    # The baseline needs robosuite with its own renderer, so it is imported before robostage imports it without.
    os.environ["MUJOCO_GL"] = choose_backend()
    import robosuite  # noqa: F401

    demo = record_episode(RecordSettings(tasks=("lift",), cameras=()), 0)
    start, actions = Start.from_json(demo.metadata["start"]), demo.columns["action"].astype(float)
    rates = []
    for size in (None, 128, 256):
        stock = stock_lift(size, start)
        theirs = rate(stock.step, actions[:20] if size else actions)
        stock.close()
        del stock
        gc.collect()  # its OpenGL context must go before ours is made current
        ours = our_rate(make_env("lift", image_size=size or 256), start, actions, looking=bool(size))
        rates.append((f"Lift, {f'two cameras at {size}' if size else 'no cameras'}", theirs, ours))
    if assets is not None:
        from robostage.sim.envs.libero import load_problem

        env = make_env("libero_10:2", libero_assets=assets)
        theirs = rate(load_problem(get_task("libero_10:2"), assets).step, actions[:40])
        rates.append(("libero_10:2, no cameras", theirs, our_rate(env, env.start(0), actions[:40], looking=False)))
    print_table(
        f"Steps a CPU second, drawing with {os.environ['MUJOCO_GL']} ({hardware()})",
        ["Scene", "Stock", "robostage", "Ratio"],
        [[name, f"{theirs:.1f}", f"{ours:.0f}", f"{ours / theirs:.1f}x"] for name, theirs, ours in rates],
    )


if __name__ == "__main__":
    main()
