"""What a user's program reads from each job's folder, through public names, as values that JSON can hold."""

import json
from functools import partial

import numpy as np
import pyarrow.parquet as pq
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
from tests.compat.jobs import JOBS, run_folder_of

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


def actions(folder, root):
    """What the policy in `folder` does at 2x. One that was trained on the joints gets them as its state."""
    episode = open_dataset(root / "inputs/demos")[0]
    policy, asked = Policy.load(folder, device="cpu"), request(root) | {"speed": 2}
    if policy.metadata.get("state_column") == "observation.joint_state":
        asked["observation/state"] = episode.column("observation.joint_state")[0]
    return outline(policy.infer(asked, seed=1)["actions"])


def metrics(folder):
    return [{key: line[key] for key in line if key not in _TIMINGS} for line in read_metrics(folder)]


def ctrl_world(root, job="ctrl_world"):
    folder = root / job
    verdict = verify(folder)
    latents = {file: torch.load(file, weights_only=True) for file in folder.glob("latent_videos/*/*/?.pt")}
    return {
        "verified": verdict.ok,
        "latents": {str(file.relative_to(folder)): outline(latent) for file, latent in latents.items()},
        "annotations": {file.stem: read_json(file) for file in folder.glob("annotation/*/*.json")},
        "meta": {file.name: read_json(file) for file in folder.glob("meta_info/*/*.json")},
    }


def droid(root):
    return ctrl_world(root, "droid")


def conversion(root):
    source = open_dataset(root / "conversion")
    [table] = map(pq.read_table, root.glob("conversion/meta/episodes/*/*.parquet"))
    return {
        "format": source.format,
        "source_episodes": table["source_episode"].to_pylist(),
        "tasks": [episode.task for episode in source],
        "columns": {name: [outline(episode.column(name)) for episode in source] for name in source.columns},
        "frames": {camera: [episode.frames(camera).shape for episode in source] for camera in source.cameras},
        "statistics": read_json(root / "conversion/meta/stats.json")["action"],
    }


def recording(root, job="recording"):
    source, episodes = open_dataset(root / job), []
    for episode in source:
        task, _ = recorded_start(episode)
        # Only the steps before any contact, which magnifies the rounding that differs between CPUs.
        columns = {name: outline(episode.column(name)[:20]) for name in ("action", "observation.state")}
        shapes = [episode.frames(camera, [0, episode.length - 1]).shape for camera in sorted(source.cameras)]
        episodes.append({"task": task, "success": episode.metadata["success"], "frames": shapes, **columns})
    return {"fps": source.fps, "columns": dict.fromkeys(source.columns, True), "episodes": episodes}


def rollouts(root):
    speeds = [episode.column("speed").ravel().tolist() for episode in open_dataset(root / "rollouts")]
    return recording(root, "rollouts") | {"speeds": speeds}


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
        "metrics": metrics(folder),
        "samples": [[batch.observation.speed.tolist(), outline(batch.targets.actions)] for batch in batches],
        "statistics": [outline(statistics.state.q01), outline(statistics.actions.q99)],
        "actions": actions(folder, root),
    }


def experiments(project):
    return read_json(project / "logs/online_sliding_ablations/online_sliding_ablation_manifest.json")["experiments"]


def sweep(root):
    return run("sweep", root) | {"experiments": experiments(root / "sweep")}


def study(root):
    files = root.glob("study/assets/*/*/norm_stats.json")
    statistics = {file.parent.name: outline(Statistics.load(file).actions.q99) for file in files}
    return {"experiments": experiments(root / "study"), "statistics": statistics}


def evaluation(root):
    [folder] = root.glob("evaluation/evaluations/*/*/*")
    return outcomes(folder)


def outcomes(folder):
    opened = Evaluation.open(folder)
    return {
        "outcomes": [[one.task, one.start, one.speed, one.success, one.steps] for one in opened.outcomes],
        "scores": [[score.speed, score.success_rate] for score in opened.scores()],
        "lines": len((folder / "episodes.jsonl").read_text().splitlines()),
        "summarised": (folder / "summary.json").exists(),
    }


def open_loop(root):
    [result] = map(read_json, root.glob("open_loop/open_loop/*/*/*/open_loop.json"))
    return {name: result[name] for name in ("step", "episodes", "chunks", "errors")}


def improvement(root):
    loop = root / "improvement"
    return {
        "policy": read_json(loop / "summary.json")["policy"].removeprefix(str(root)),
        "rollouts": recording(root, "improvement/rollouts/start"),
        "pairs": {folder.name: np.asarray(load_pairs(folder).indices).tolist() for folder in loop.glob("pairs/*")},
        "metrics": metrics(run_folder_of(root, "improvement")),
        "actions": actions(run_folder_of(root, "improvement"), root),
        "evaluations": {folder.name: outcomes(folder) for folder in loop.glob("evaluations/*/*/*")},
        "reported": (loop / "report.html").exists(),
    }


def report(root):
    return {"losses": read_json(root / "report/report.json")["losses"]}


def export(root):
    model, layouts = Checkpoint.open(run_folder_of(root, "pi05_training")).config.model, {}
    for folder in (root / "export").iterdir():
        squares = sum(weight.square().sum().item() for weight in build_model(model, folder).parameters())
        layouts[folder.name] = {"squares": squares, "origin": read_json(folder / "robostage.json")}
    return layouts


def plugin_export(root):
    folder = root / "plugin_export"
    described = {name: read_json(folder / f"{name}.json") for name in ("config", "robostage")}
    return described | {"actions": actions(folder, root)}


def pairs(root):
    opened = load_pairs(root / "pairs/pairs")
    progress = {file.name: pq.read_table(file).to_pydict() for file in root.glob("pairs/pairs/progress_?.parquet")}
    return {
        "count": len(opened),
        "indices": np.asarray(opened.indices).tolist(),
        "arrays": {name: outline(array) for name, array in opened.construct_pref_data().items() if "votes" not in name},
        "votes": [float(opened[0][name][0]) for name in ("votes", "votes_2")],
        "progress": {name: columns.pop("progress_sparse") for name, columns in progress.items()},
        "progress_rows": progress,
        "cache": sorted(str(file.relative_to(root)) for file in root.glob("pairs/cache/*/[!.]*")),
    }


TRAINING_JOBS = tuple(job for job in JOBS if job.endswith("training"))
_READERS = {job: partial(run, job) for job in TRAINING_JOBS} | {
    reader.__name__: reader
    for reader in (
        *(ctrl_world, droid, conversion, recording, rollouts, replay, tracks, sweep, study),
        *(evaluation, open_loop, improvement, report, export, plugin_export, pairs),
    )
}


def read(job, root):
    return json.loads(json.dumps(_READERS[job](root)))
