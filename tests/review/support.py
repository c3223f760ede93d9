import json
from dataclasses import replace

import numpy as np
from click.testing import CliRunner

from robostage.core.main import main
from robostage.core.writers import write_dataset
from tests.train.synthetic import libero_episodes

BLACK, FROZEN, SWAPPED, IDLE = 3, 6, 9, 12
FAULTY = {BLACK, FROZEN, SWAPPED}
AGENT, WRIST = "observation.images.image", "observation.images.wrist_image"


def labels_file(dataset):
    return dataset.with_name(f"{dataset.name}.labels.json")


def write_labels(dataset, *episodes, pairs=()):
    """As a person would in an editor."""
    labels_file(dataset).write_text(json.dumps({"version": 1, "episodes": episodes, "pairs": pairs}))


def saved_marks(dataset):
    entries = json.loads(labels_file(dataset).read_text())["episodes"]
    return {entry["episode"]: {key: entry[key] for key in entry.keys() - {"episode", "digest"}} for entry in entries}


def robostage(*words, fails=False):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert bool(result.exit_code) == fails, result.output
    return result.output


def record_trials(path, told, helped=(), seed=0):
    """A recording with the columns that the plugin writes. `told` has each episode's policy and speed."""
    episodes = libero_episodes(len(told), length=14, seed=seed)
    for number, (episode, (policy, speed)) in enumerate(zip(episodes, told, strict=True)):
        steps = len(episode.columns["action"])
        constants = {"policy_id": policy.id, "speed": np.float32(speed), "intervention": number in helped}
        episode.columns.update({name: np.full(steps, value) for name, value in constants.items()})
    write_dataset(path, [replace(episode, task="lift the cube") for episode in episodes], "lerobot", fps=20)
    for policy, _ in told:
        policy.add_to(path)
    return path
