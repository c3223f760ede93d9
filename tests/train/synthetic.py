"""Small made-up episodes in LIBERO's conventions, whose every frame says where it came from."""

import json

import numpy as np

from robostage.core.writers import EpisodeData

TASKS = ("lift the cube", "put the can in the bin")
AGENT_VIEW, WRIST_VIEW = "observation.images.image", "observation.images.wrist_image"
GREEN_PER_EPISODE, BLUE_PER_STEP = 8, 2


def libero_actions(length, rng):
    """Smooth deltas that reach 0.9, and a gripper that closes half-way."""
    phases = np.linspace(0, 2 * np.pi, length)[:, None] * rng.uniform(0.5, 1.5, 6) + rng.uniform(0, 2 * np.pi, 6)
    gripper = np.where(np.arange(length) < length // 2, -1.0, 1.0)
    return np.column_stack([np.sin(phases) * [0.9, 0.9, 0.9, 0.1, 0.1, 0.1], gripper]).astype(np.float32)


def track_columns(length, rng, window=16):
    """The published columns, for points that each drift at their own steady pace."""
    along = np.linspace(0.1, 0.9, 5)
    start = rng.uniform(0.3, 0.7, (39, 2))
    start[7:32] = [(x, y) for x in along for y in along]
    pace = rng.uniform(-0.002, 0.002, (39, 2))
    now = start + np.arange(length)[:, None, None] * pace
    now[:, 7:32] = start[7:32]
    ahead = np.minimum(np.arange(window), length - 1 - np.arange(length)[:, None])
    columns = {
        "agentview_mesh_vertices_2d": now[:, :7],
        "wrist_mesh_vertices_2d": now[:, 32:],
        "wrist_tracks": now[:, 7:],
        "track_targets_raw": now[:, None] + ahead[:, :, None, None] * pace,
    }
    return {name: values.astype(np.float32) for name, values in columns.items()}


def libero_episodes(count=6, length=30, size=(32, 32), tracks=False, seed=0):
    """Episode i has `length + i` steps. Its state ends with (i, step), which its frames show as green and blue."""
    rng = np.random.default_rng(seed)
    episodes = []
    for number in range(count):
        steps = np.arange(length + number)
        actions = libero_actions(len(steps), rng)
        state = np.column_stack([0.01 * actions[:, :6].cumsum(axis=0), np.full(len(steps), number), steps])
        columns = {"observation.state": state.astype(np.float32), "action": actions}
        frames = {}
        for camera, red in ((AGENT_VIEW, 40), (WRIST_VIEW, 90)):
            frames[camera] = np.empty((len(steps), *size, 3), np.uint8)
            frames[camera][..., 0] = red
            frames[camera][..., 1] = number * GREEN_PER_EPISODE % 256
            frames[camera][..., 2] = (steps * BLUE_PER_STEP % 256)[:, None, None]
        if tracks:
            columns |= track_columns(len(steps), rng)
        episodes.append(EpisodeData(task=TASKS[number % 2], columns=columns, frames=frames))
    return episodes


ARM_NAMES = (
    "shoulder_pan.pos",
    "shoulder_lift.pos",
    "elbow_flex.pos",
    "wrist_flex.pos",
    "wrist_roll.pos",
    "gripper.pos",
)


def arm_episodes(count=6, length=60, seed=0):
    """Joint targets in degrees and a continuous gripper from 0 to 100, which the state follows a step later."""
    rng = np.random.default_rng(seed)
    episodes = libero_episodes(count, length, seed=seed)
    for episode in episodes:
        steps = np.arange(len(episode.columns["action"]))
        joints = 40 * np.sin(steps[:, None] * rng.uniform(0.03, 0.08, 5) + rng.uniform(0, 6, 5))
        actions = np.column_stack([joints, np.interp(steps, [25, 31], [0, 100])]).astype(np.float32)
        episode.columns.update({"action": actions, "observation.state": np.concatenate([actions[:1], actions[:-1]])})
    return episodes


def episodes_of(actions, states=None, cameras=None):
    """An episode for each array of actions, whose state by default follows a step later. `cameras` have one colour."""
    states = [np.concatenate([each[:1], each[:-1]]) for each in actions] if states is None else states
    return [
        EpisodeData(
            TASKS[0],
            {"observation.state": state.astype(np.float32), "action": action.astype(np.float32)},
            {
                f"observation.images.{name}": np.full((len(action), 16, 16, 3), colour, np.uint8)
                for name, colour in (cameras or {"top": 90}).items()
            },
        )
        for action, state in zip(actions, states, strict=True)
    ]


def joint_paths(joints=5, count=3, length=60, seed=0):
    """(episodes, steps, joints) of slow swings of up to 40 degrees."""
    rng = np.random.default_rng(seed)
    pace, phase = rng.uniform(0.03, 0.08, (count, 1, joints)), rng.uniform(0, 6, (count, 1, joints))
    return 40 * np.sin(np.arange(length)[:, None] * pace + phase)


def gripper_paths(opened=0, closed=100, ramp=6, count=3, length=60, at=25):
    """(episodes, steps, 1) of a gripper that closes in `ramp` steps."""
    return np.tile(np.interp(np.arange(length), [at, at + ramp], [opened, closed])[:, None], (count, 1, 1))


def name_columns(path, action, state=None):
    """Give the numbers of a LeRobot dataset's action and state these names, and return its path."""
    info = json.loads((path / "meta/info.json").read_text())
    info["features"]["action"]["names"] = list(action)
    info["features"]["observation.state"]["names"] = list(state or action)
    (path / "meta/info.json").write_text(json.dumps(info))
    return path
