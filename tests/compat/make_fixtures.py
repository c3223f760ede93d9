"""Write a release's fixtures. Run it from this repository with the Python of a checkout of that release:

    OMP_NUM_THREADS=1 CHECKOUT/.venv/bin/python -m tests.compat.make_fixtures CHECKOUT tests/compat/NAME

Then add NAME to `storage.RELEASES` and `jobs.ADDED_IN`. v0.1.0 is commit 04bd223, and e7f62e0 is named after its own.
Never write a release's fixtures again with later code: they stand for what users have.
"""

import importlib
import inspect
import io
import json
import multiprocessing
import os
import pkgutil
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

import sentencepiece
import torch
from safetensors.torch import save_file

import robostage.core
from robostage.core import EpisodeData, open_dataset, sample_path, write_dataset
from robostage.train import Policy, get_config
from robostage.train.model import build_model
from robostage.train.tracks import scene_calibration
from tests.compat import interface, jobs, readings
from tests.compat.storage import restore, store

# A stopped job is killed as it is about to open or rename a path like this for the given time.
KILLED_AT = {
    "ctrl_world": ("os.rename", "*_0001/2.pt", 1),
    "recording": ("os.rename", "*/episode_000001.mp4", 2),
    "replay": ("open", "*/played.jsonl", 2),
    "tracks": ("os.rename", "*/episode_000001.parquet", 1),
    **dict.fromkeys(readings.TRAINING_JOBS, ("os.rename", "*/run/6", 1)),
    "evaluation": ("open", "*/episodes.jsonl", 3),
    "pairs": ("os.rename", "*/cache/*.safetensors", 2),
    "droid": ("os.rename", "*_0001/2.pt", 1),
    "conversion": ("os.rename", "*/meta/stats.json", 1),
    "rollouts": ("os.rename", "*/episode_000001.parquet", 1),
    "improvement": ("os.rename", "*/clone_winners-1/4", 1),
}
# The modules whose names the manual shows, beside those that packages export.
DOCUMENTED = {
    "robostage.train.configs": "CONFIG_NAMES LearningRate AdamW Lora",
    "robostage.train.checkpoint": "run_folder saved_steps read_metrics CheckpointError",
    "robostage.train.experiments": "EXPERIMENTS SHARED_NORM_CONTROLS Experiment select_experiments",
    "robostage.train.ablation.sweep": "run_ablation AblationSettings SweepError",
    "robostage.train.tokenizer": "load_tokenizer Tokenizer speed_prompt TokenizerError",
    "robostage.train.policy": "request_speed",
}
MAKE_LINES = (
    "preprocess OUT=@out RLDS_DIR=@rlds SVD_PATH=@svd NUM_GPUS=3 ARGS=@args",
    "train OUT=@out EXP=@exp DATA_ROOT=@data PI05_BASE=@base CONFIG=@config NUM_GPUS=3 ARGS=@args",
    "eval OUT=@out EXP=@exp CONFIG=@config DATA_ROOT=@data ARGS=@args",
    "report OUT=@out DATA_ROOT=@data ARGS=@args",
    "inspect OUT=@out CONFIG=@config DATA_ROOT=@data ARGS=@args",
    "pbrl OUT=@out DATASET_1=@one DATASET_2=@two EXPERT=@expert ENCODER=@encoder ARGS=@args",
    "study OUT=@out ARGS=@args",
    "doctor OUT=@out ARGS=@args",
    "bench ONLY=@only",
    "train OUT=@out STUDY=@study",
    "eval OUT=@out STUDY=@study",
    "improve OUT=@out POLICY=@policy ROUNDS=@rounds ROLLOUTS=@rollouts DATA_ROOT=@data ENCODER=@encoder NUM_GPUS=3 "
    "ARGS=@args",
    "gpu-check OUT=@out ARGS=@args",
)
SCRIPT_SUFFIXES = (".py", ".sh", ".sbatch")
# Those that Make hands on to shell scripts, and those of the multinode script.
SCRIPT_VARIABLES = (
    "RUNTIME PYTHON TORCH_BACKEND BASE_IMAGE BUILD_ARGS CA_BUNDLE CACHE_VOLUME RUN_ARGS SHM_SIZE DATA_ROOT PI05_BASE "
    "WORKER_NUM NGPU MASTER_ADDR PORT NODE_ADDR SPEEDS ASSET_ID PROJECT_ROOT LOG_RANK MAX_RESTARTS LAUNCHER ENV_FILE "
    "DRY_RUN IS_HOST HOST_UID HOST_GID DLROVER_MASTER_ADDR NODE_RANK"
)
# What a user writes by hand. The config learns the arm's joints as targets, which the robot file describes.
TOML_FILES = {
    "joints.toml": """\
version = 1
extends = "pi05_tiny"
speed_range = [0.5, 2]

[data]
state_column = "observation.joint_state"
action_column = "observation.joint_state"
relative_actions = true
robot_file = "robot.toml"
""",
    "robot.toml": """\
[parts.arm]
kind = "target"
columns = "0-3"
state = "0-3"

[parts.wrist]
kind = "euler"
columns = "4-6"
state = "4-6"
axes = "ZYX"
""",
    "study.toml": """\
extends = "pi05_tiny"
seeds = [1, 2]
data.repo_id = "demos"

[experiments.smooth]
speed_range = [0.5, 2]

[experiments.three]
speeds = [0.5, 1, 2]
norm-source = "retimed"
""",
}


def write_inputs(folder):
    """Ten small frames of four episodes of the bundled sample, and the other files that the jobs read."""
    source, episodes = open_dataset(sample_path("demos"), episodes=range(4)), []
    for episode in source:
        steps = list(range(0, episode.length, episode.length // 10))[:10]
        names = ("observation.state", "observation.joint_state", "action", "next.reward")
        columns = {name: episode.column(name)[steps] for name in names}
        frames = {camera: episode.frames(camera, steps)[:, ::4, ::4] for camera in source.cameras}
        episodes.append(EpisodeData(episode.task, columns, frames, {}))
    write_dataset(folder / "demos", episodes, video=False)
    write_dataset(folder / "rlds", episodes[:2], format="rlds")
    for name, text in TOML_FILES.items():
        (folder / name).write_text(text)
    write_json(folder / "cameras.json", scene_calibration("robostage").to_json())

    pieces = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(f"Perform the task at 0.5x speed. {episode.task}" for episode in episodes),
        model_writer=pieces,
        model_type="bpe",
        vocab_size=jobs.NARROW["vocab_size"],
        byte_fallback=True,
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        user_defined_symbols=["\n"],
        **{f"{name}_id": place for place, name in enumerate(("pad", "eos", "bos", "unk"))},
        **{f"{name}_piece": f"<{name}>" for name in ("pad", "eos", "bos")},
    )
    (folder / "pieces.model").write_bytes(pieces.getvalue())
    model = build_model(replace(get_config("pi05_libero_various_speed_all").model, **jobs.NARROW))
    generator = torch.Generator().manual_seed(0)
    weights = {
        name: one + 0.1 * torch.randn(one.shape, generator=generator) for name, one in model.state_dict().items()
    }
    save_file(weights, folder / "base.safetensors")


def die_during(job, root):
    """Run a job until this process is killed, with no chance to tidy up."""
    event, pattern, count = KILLED_AT[job]
    seen = []

    def watch(name, arguments):
        if name == event and any(fnmatch(str(argument), pattern) for argument in arguments[:2]):
            seen.append(name)
            if len(seen) == count:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    jobs.JOBS[job](root)


def run_until_killed(job, root):
    context = multiprocessing.get_context("forkserver")  # an OpenGL context does not survive a plain fork
    context.set_forkserver_preload(["tests.compat.readings", "torch._dynamo"])
    child = context.Process(target=die_during, args=(job, root))
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL, f"{job} was not stopped"


def write_output(job, root, target):
    """Keep a job's folder as it is when stopped, and again once the release has finished it."""
    if job == "sweep":
        jobs.sweep(root, steps=2)
        shutil.rmtree(root / "sweep/logs/online_sliding_ablations/torchrun")
    elif job in KILLED_AT:
        run_until_killed(job, root)
    if job in (*readings.TRAINING_JOBS[1:], "improvement"):  # one half-saved step is enough, and they are large
        shutil.rmtree(*jobs.run_folder_of(root, job).glob(".partial-*"))
    for half_saved in list((root / job).glob("cache/*/.partial-*")):  # large, and v0.1.0's fixtures have one
        half_saved.unlink()
    if (root / job).exists():
        store(root / job, target / "stopped" / job, root)
        restore(target / "stopped" / job, root / job, root)
    jobs.JOBS[job](root)
    write_json(target / "readings" / f"{job}.json", readings.read(job, root))
    if job != "sweep":
        store(root / job, target / "finished" / job, root)


def public_names(checkout):
    pages = "".join(page.read_text() for page in checkout.glob("docs/*.md"))
    shown = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]+`", pages, flags=re.DOTALL))))
    exported = {module: names.split() for module, names in DOCUMENTED.items()}
    for stage in ("core", "sim", "preprocess", "train", "pbrl"):
        top = importlib.import_module(f"robostage.{stage}")
        below = [f"{top.__name__}.{one.name}" for one in pkgutil.iter_modules(top.__path__) if one.ispkg]
        modules = [name for name in (top.__name__, *below) if name in pages or name == "robostage.pbrl.scorers"]
        for name in modules:
            exported[name] = [*exported.get(name, []), *getattr(importlib.import_module(name), "__all__", [])]
    paths = [f"{module}:{name}" for module, names in exported.items() for name in names if name in shown]
    for path in list(paths):
        if inspect.isclass(kind := interface.resolve(path)):
            fields = set(getattr(kind, "__dataclass_fields__", ()))
            paths += [f"{path}.{member}" for member in interface.members(kind) & (shown | fields)]
    return {path: interface.describe_signature(interface.resolve(path)) for path in sorted(paths)}


def make_interface(checkout):
    listed = subprocess.run(["make", "help"], cwd=checkout, capture_output=True, text=True, check=True).stdout
    passed = {}
    for line in MAKE_LINES:
        words = interface.dry_run(checkout, line)
        given = [place for place, word in enumerate(words) if "@" in word or word == "3"]
        passed[line] = [words[place - words[place - 1].startswith("--") : place + 1] for place in given]
    return {
        "targets": re.findall(r"^  make (\S+)", listed, flags=re.MULTILINE),
        "scripts": sorted(script.name for script in checkout.glob("scripts/*.*") if script.suffix in SCRIPT_SUFFIXES),
        "script_variables": SCRIPT_VARIABLES.split(),
        **passed,
    }


def write_interface(checkout, root, target):
    flags = {
        f"{name}: {flag}": interface.describe_flag(command, flag)
        for name, command in interface.commands().items()
        for flag in interface.parameters(command)
    }
    write_json(target / "flags.json", flags)
    write_json(target / "names.json", public_names(checkout))
    write_json(target / "presets.json", interface.presets())
    write_json(target / "make.json", make_interface(checkout))
    write_json(target / "server.json", Policy.load(jobs.run_folder_of(root, "training"), device="cpu").metadata)


def write_json(path, mapping):
    """A line for each key, which keeps the file short and lets a search show a whole entry."""
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in mapping.items()]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    checkout, target = (Path(argument).resolve() for argument in sys.argv[1:])
    assert Path(robostage.core.__file__).is_relative_to(checkout), f"Run this with {checkout}/.venv/bin/python."
    target.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        write_inputs(root / "inputs")
        store(root / "inputs", target / "finished/inputs", root)
        for job in jobs.JOBS:
            write_output(job, root, target)
        write_interface(checkout, root, target)
