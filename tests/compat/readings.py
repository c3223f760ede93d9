"""What a user's program reads from each job's folder, through public names, as values that JSON can hold."""

import json
from functools import partial

import numpy as np
import torch

from robostage.core import open_dataset
from robostage.pbrl import load_pairs
from robostage.preprocess import verify
from robostage.sim import recorded_start
from robostage.train import Checkpoint, Policy
from robostage.train.checkpoint import read_metrics, saved_steps
from robostage.train.data import Demonstrations, Loader, Statistics, Transforms
from robostage.train.evaluation import Evaluation
from robostage.train.model import build_model
from robostage.train.tracks import Calibration, query_points, read_calibrations
from tests.compat.jobs import run_folder_of

_TIMINGS = ("samples_per_second", "data_wait_share")


def outline(array):
    """An array's shape, and a few means of it that change if its numbers do or if they change places."""
    values = np.asarray(array, dtype=np.float64).ravel()
    weights = np.cos(np.arange(len(values)) * np.array([[0], [0.7], [2.1]]))
    return {"shape": list(np.shape(array)), "means": (weights @ values / np.sqrt(max(len(values), 1))).tolist()}


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def request(root):
    episode = open_dataset(root / "inputs/demos")[0]
    return {
        "observation/image": episode.frames("observation.images.image", [0])[0],
        "observation/wrist_image": episode.frames("observation.images.wrist_image", [0])[0],
        "observation/state": episode.column("observation.state")[0],
        "prompt": episode.task,
    }


def ctrl_world(root):
    folder = root / "ctrl_world"
    verdict = verify(folder)
    latents = {file: torch.load(file, weights_only=True) for file in folder.glob("latent_videos/*/*/?.pt")}
    return {
        "verified": verdict.ok,
        "latents": {str(file.relative_to(folder)): outline(latent) for file, latent in latents.items()},
        "annotations": {file.stem: read_json(file) for file in folder.glob("annotation/*/*.json")},
        "meta": {file.name: read_json(file) for file in folder.glob("meta_info/*/*.json")},
    }


def recording(root):
    source, episodes = open_dataset(root / "recording"), []
    for episode in source:
        task, _ = recorded_start(episode)
        # Only the steps before any contact, which magnifies the rounding that differs between CPUs.
        columns = {name: outline(episode.column(name)[:20]) for name in ("action", "observation.state")}
        shapes = [episode.frames(camera, [0, episode.length - 1]).shape for camera in sorted(source.cameras)]
        episodes.append({"task": task, "success": episode.metadata["success"], "frames": shapes, **columns})
    return {"fps": source.fps, "columns": dict.fromkeys(source.columns, True), "episodes": episodes}


def replay(root):
    [file] = root.glob("replay/replays/*/replay.json")
    return {
        "played": len(file.with_name("played.jsonl").read_text().splitlines()),
        "results": [
            {"retiming": result["retiming"], "successes": [outcome["success"] for outcome in result["outcomes"]]}
            for result in read_json(file)["results"]
        ],
    }


def tracks(root):
    source = open_dataset(root / "tracks")
    state = source[0].column("observation.state")[0]
    recorded = read_calibrations(root / "tracks").for_task(source[0].task)
    from_file = Calibration.from_json(read_json(root / "inputs/cameras.json"))
    return {
        "points": [outline(query_points(state, calibration)) for calibration in (recorded, from_file)],
        # The gripper's points only: the grid follows optical flow, which OpenCV computes differently on each CPU.
        "targets": [outline(episode.column("track_targets_long")[:, :, :7]) for episode in source],
        "visibility": [episode.column("track_visibility").shape for episode in source],
    }


def run(job, root):
    folder = run_folder_of(root, job)
    checkpoint = Checkpoint.open(folder)
    config = checkpoint.config
    transforms = Transforms(config.data, config.model, checkpoint.statistics(), checkpoint.tokenizer())
    loader = Loader(Demonstrations.open(config.data), transforms, batch_size=config.batch_size, seed=config.seed)
    batches = [loader.batch(step) for step in range(checkpoint.step)]
    [statistics] = map(Statistics.load, root.glob(f"{job}/assets/*/*/norm_stats.json"))
    described = ("step", "controller", "eval_speeds", "stand_in", "run_id", "prompts", "camera_sizes")
    return {
        **{name: getattr(checkpoint, name) for name in described},
        "saved_steps": saved_steps(folder),
        "metrics": [{key: line[key] for key in line if key not in _TIMINGS} for line in read_metrics(folder)],
        "samples": [[batch.observation.speed.tolist(), outline(batch.targets.actions)] for batch in batches],
        "statistics": [outline(statistics.state.q01), outline(statistics.actions.q99)],
        "actions": outline(Policy.load(folder, device="cpu").infer(request(root) | {"speed": 2}, seed=1)["actions"]),
    }


def sweep(root):
    manifest = read_json(root / "sweep/logs/online_sliding_ablations/online_sliding_ablation_manifest.json")
    return run("sweep", root) | {"experiments": manifest["experiments"]}


def evaluation(root):
    [folder] = root.glob("evaluation/evaluations/*/*/*")
    opened = Evaluation.open(folder)
    return {
        "outcomes": [[one.task, one.start, one.speed, one.success, one.steps] for one in opened.outcomes],
        "scores": [[score.speed, score.success_rate] for score in opened.scores()],
        "lines": len((folder / "episodes.jsonl").read_text().splitlines()),
        "summarised": (folder / "summary.json").exists(),
    }


def report(root):
    return {"losses": read_json(root / "report/report.json")["losses"]}


def export(root):
    model, layouts = Checkpoint.open(run_folder_of(root, "pi05_training")).config.model, {}
    for folder in (root / "export").iterdir():
        squares = sum(weight.square().sum().item() for weight in build_model(model, folder).parameters())
        layouts[folder.name] = {"squares": squares, "origin": read_json(folder / "robostage.json")}
    return layouts


def pairs(root):
    opened = load_pairs(root / "pairs/pairs")
    return {
        "count": len(opened),
        "indices": np.asarray(opened.indices).tolist(),
        "arrays": {name: outline(array) for name, array in opened.construct_pref_data().items() if "votes" not in name},
        "votes": [float(opened[0][name][0]) for name in ("votes", "votes_2")],
        "cache": sorted(str(file.relative_to(root)) for file in root.glob("pairs/cache/*/[!.]*")),
    }


TRAINING_JOBS = ("training", "expert_training", "track_training", "pi05_training")
_READERS = {job: partial(run, job) for job in TRAINING_JOBS} | {
    reader.__name__: reader
    for reader in (ctrl_world, recording, replay, tracks, sweep, evaluation, report, export, pairs)
}


def read(job, root):
    return json.loads(json.dumps(_READERS[job](root)))
