"""Writes a copy of a LeRobot dataset with point tracks."""

import shutil
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from robostage.core import open_dataset
from robostage.core.devices import opencv_on_one_thread, usable_cores
from robostage.core.errors import DatasetError, SettingsError, choices_hint
from robostage.core.files import atomic_file
from robostage.core.fingerprints import bytes_fingerprint, fingerprint
from robostage.core.outputs import claim_output
from robostage.core.prefetch import prefetch
from robostage.core.progress import Progress, say, track
from robostage.core.readers.lerobot import LeRobotEpisode, LeRobotSource
from robostage.core.roles import choose_column, is_wrist_camera
from robostage.train.tracks import columns, lerobot_copy
from robostage.train.tracks.calibration import RECORD_FILE, Calibration, CalibrationSet
from robostage.train.tracks.flow import in_image
from robostage.train.tracks.gripper import STATE_WIDTH, query_points
from robostage.train.tracks.labels import Labels, empty_columns, label_episode
from robostage.train.tracks.preview import write_preview
from robostage.train.tracks.scenes import ANY_LIBERO_SCENE, SCENE_NAMES, libero_scene_at, scene_calibration
from robostage.train.tracks.settings import TrackSettings

PREVIEW_FILE = Path("tracks_preview.png")
_WORK_FOLDER = ".labels"
_RECORDING_FILE = Path("meta/robostage.json")  # not copied, or `sim record` could append unlabelled episodes
_FROM_FILE = "file"  # the scene's name, where the user gave the calibration
_MIN_SHARE_IN_VIEW = 0.25


def label_tracks(
    source: str | Path, out: str | Path, settings: TrackSettings | None = None, *, workers: int | None = None
) -> Path:
    """Copy the LeRobot dataset `source` to `out` with the track columns added. Run it again to finish a stopped run."""
    out = Path(out)
    if workers is not None and workers < 0:
        raise SettingsError(f"--workers is {workers}.", "Choose 0 or more.")
    labeller = _Labeller(_open_source(Path(source), out), out, settings or TrackSettings())
    with claim_output(out, str(RECORD_FILE), labeller.description):
        labeller.run(usable_cores() if workers is None else max(workers, 1))
    return out


def _open_source(path: Path, out: Path) -> LeRobotSource:
    source = open_dataset(path)
    if not isinstance(source, LeRobotSource):
        raise DatasetError(
            f"{path} is {source.format}, and tracks are LeRobot columns.", "Convert it to LeRobot first."
        )
    here, there = source.path.resolve(), out.resolve()
    if there.is_relative_to(here) or here.is_relative_to(there):
        raise SettingsError(f"The output {out} overlaps the source {path}.", "Choose a folder apart from it.")
    source.require_files()
    return source


def _choose_wrist_camera(source: LeRobotSource, chosen: str | None) -> str:
    names = [chosen] if chosen else [name for name in source.cameras if is_wrist_camera(name)]
    if len(names) != 1:
        raise DatasetError(
            f"{source.path} has {len(names) or 'no'} cameras named like a wrist camera.",
            f"Name one with --wrist-camera. {choices_hint('wrist', source.cameras)}",
        )
    source.require_cameras(names)
    return names[0]


def _choose_scene(episode: LeRobotEpisode, hand: np.ndarray, settings: TrackSettings) -> str:
    if settings.calibration is not None:
        return _FROM_FILE
    if settings.scene == ANY_LIBERO_SCENE:
        if (found := libero_scene_at(hand)) is None:
            raise DatasetError(
                f"In {episode}, the hand starts at {hand.round(2)}, which is its home in none of LIBERO's scenes.",
                f"Give --calibration, or name the scene: {', '.join(SCENE_NAMES)}.",
            )
        return found
    scene = settings.scene or episode.metadata.get("scene")
    if scene not in SCENE_NAMES:
        raise DatasetError(
            f"Nothing says where the cameras were in {episode}.",
            f"For LIBERO's data give --scene {ANY_LIBERO_SCENE}; for your own, give --calibration FILE.",
        )
    return str(scene)


class _Labeller:
    """Its constructor checks every episode's state and scene, so that a fault shows before any frame is decoded."""

    def __init__(self, source: LeRobotSource, out: Path, settings: TrackSettings) -> None:
        self.source, self.out, self.settings = source, out, settings
        self.state_column = choose_column(source, "state", settings.state_column, "--state-column")
        if (shape := source.columns[self.state_column].shape) != (STATE_WIDTH,):
            raise DatasetError(
                f"Column {self.state_column!r} of {source.path} has the shape {shape}, not ({STATE_WIDTH},).",
                "Name a column with the hand's position (3), axis-angle (3) and finger joints (2) in --state-column.",
            )
        self.wrist = _choose_wrist_camera(source, settings.wrist_camera)
        self.data_files = lerobot_copy.data_files(source)
        self.unchanged_files = lerobot_copy.other_files(
            source, {*self.data_files, lerobot_copy.INFO_FILE, RECORD_FILE, PREVIEW_FILE, _RECORDING_FILE}
        )
        self.calibrations: dict[int, Calibration] = {}
        self.description = self._check_episodes()

    def _check_episodes(self) -> dict[str, Any]:
        """Find each episode's calibration, and return what decides the output, for meta/tracks.json."""
        scenes: dict[str, Calibration] = {}
        tasks: dict[str, set[str]] = {}
        digests, in_view = [], []
        for index in self.source.indices:
            episode = LeRobotEpisode(self.source, index)
            states = episode.column(self.state_column)
            if not np.isfinite(states).all():
                raise DatasetError(f"In {episode}, {self.state_column!r} is not finite.", "Repair or remove it.")
            scene = _choose_scene(episode, states[0, :3], self.settings)
            if scene not in scenes:
                scenes[scene] = self.settings.calibration or scene_calibration(scene)
            self.calibrations[index] = scenes[scene]
            tasks.setdefault(episode.task, set()).add(scene)
            digests.append((scene, bytes_fingerprint(states.tobytes())))
            in_view.append(in_image(query_points(states, scenes[scene])[:, columns.AGENT_GRIPPER_POINTS]).mean())
        if np.mean(in_view) < _MIN_SHARE_IN_VIEW:
            raise DatasetError(
                f"With this calibration, {1 - np.mean(in_view):.0%} of gripper points are outside the agent view.",
                "Check the scene, or that the calibration and the state share one frame and are in metres.",
            )
        files = (*self.data_files, *self.unchanged_files)
        sizes = [(str(path), (self.source.path / path).stat().st_size) for path in files]
        return {
            **CalibrationSet(scenes, {task: tuple(sorted(names)) for task, names in tasks.items()}).to_json(),
            "source": fingerprint([self.source.fingerprint(), digests, sizes]),
            "state_column": self.state_column,
            "wrist_camera": self.wrist,
            "window": self.settings.window,
            "max_flow_error": self.settings.max_flow_error,
        }

    def run(self, workers: int) -> None:
        added = empty_columns(self.settings.window)
        if replaced := [name for name in added if name in self.source.columns]:
            say(f"The source already has {', '.join(replaced)}; the copy gets new ones.")
        unwritten = {path: indices for path, indices in self.data_files.items() if not (self.out / path).is_file()}
        wanted = [index for indices in unwritten.values() for index in indices]
        lengths = {episode.index: episode.length for episode in self.source}
        unlabelled = {index for index in wanted if not self._saved(index).is_file()}
        done = sum(length for index, length in lengths.items() if index not in unlabelled)
        with (
            opencv_on_one_thread(),
            Progress("Labelling", sum(lengths.values()), "frames", done=done) as progress,
            closing(prefetch(self._label, wanted, workers=workers, ahead=2 * workers)) as finished,
        ):
            for path, indices in unwritten.items():
                for index in indices:
                    next(finished)
                    progress.advance(lengths[index] if index in unlabelled else 0)
                lerobot_copy.write_with_columns(self.source, indices, self.out / path, self._load_columns)
                for index in indices:
                    self._saved(index).unlink()

        missing = [path for path in self.unchanged_files if not (self.out / path).is_file()]
        for path in track(missing, "Copying", len(missing), "files"):
            # Not a link: editing the copy in place would then change the source.
            with atomic_file(self.out / path) as partial:
                shutil.copyfile(self.source.path / path, partial)
        shutil.rmtree(self.out / _WORK_FOLDER, ignore_errors=True)
        lerobot_copy.write_info(self.source, self.out, added)

    def _saved(self, index: int) -> Path:
        """Where an episode's labels are kept until its data file is written; a v3.0 file can take hours to label."""
        return self.out / _WORK_FOLDER / f"{index}.npz"

    def _label(self, index: int) -> None:
        if self._saved(index).is_file():
            return
        episode, settings = LeRobotEpisode(self.source, index), self.settings
        states, frames = episode.column(self.state_column), episode.iter_frames(self.wrist)
        labels = label_episode(states, frames, self.calibrations[index], settings.window, settings.max_flow_error)
        if index == self.source.indices[0]:
            agent = next((name for name in self.source.cameras if name != self.wrist), None)
            write_preview(self.out / PREVIEW_FILE, episode, agent, self.wrist, labels)
            say(f"The green points should lie on the gripper in {self.out / PREVIEW_FILE}")
        with atomic_file(self._saved(index)) as partial:
            np.savez(partial, points=labels.points, visible=labels.visible)

    def _load_columns(self, index: int) -> dict[str, np.ndarray]:
        with np.load(self._saved(index), allow_pickle=False) as saved:
            return Labels(saved["points"], saved["visible"]).as_columns()
