"""The summary that `robostage info` prints: what a dataset holds, and which files are missing or damaged."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from robostage.core.checks.flags import Findings, describe_flags
from robostage.core.episodes import Episode, EpisodeSource
from robostage.core.errors import DatasetError, abridge, name_episodes
from robostage.core.fingerprints import to_jsonable
from robostage.core.progress import track
from robostage.core.robot.recording import find_gaps

_FORMAT_VERSION = 1
_QUIET_EPISODES = 2000


@dataclass
class Summary:
    source: EpisodeSource
    cameras: Sequence[str]
    lengths: list[int] = field(default_factory=list)
    tasks: Counter[str] = field(default_factory=Counter)
    splits: Counter[str] = field(default_factory=Counter)
    missing_files: list[Path] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    without_task: list[int] = field(default_factory=list)
    findings: Findings = field(default_factory=Findings)

    @property
    def contradictions(self) -> list[str]:
        """Where the metadata is wrong and the data was followed. Other tools may not follow it."""
        return [note.message for notes in self.source.notes.values() for note in notes if note.contradiction]

    def as_json(self) -> dict[str, Any]:
        return to_jsonable(
            {
                "version": _FORMAT_VERSION,
                "path": self.source.path,
                "format": self.source.format,
                "episodes": len(self.source),
                "frames": sum(self.lengths),
                "fps": self.source.fps,
                "splits": dict(self.splits),
                "cameras": {name: self.source.cameras[name] for name in self.cameras},
                "columns": dict(self.source.columns),
                "tasks": dict(self.tasks),
                "episodes_without_task": self.without_task,
                "notes": [note.message for notes in self.source.notes.values() for note in notes],
                "missing_files": self.missing_files,
                "faults": self.faults,
                "flags": self.findings.flags,
                "notes_of_checks": self.findings.notes,
            }
        )

    def as_text(self) -> str:
        source = self.source
        splits = ", ".join(f"{count} {split}" for split, count in self.splits.items())
        spread = f" ({min(self.lengths)} to {max(self.lengths)} an episode)" if self.lengths else ""
        width = max(map(len, [*self.cameras, *source.columns]), default=0)
        lines = [
            f"path      {source.path}",
            f"format    {source.format}",
            f"episodes  {len(source)}" + (f" ({splits})" if splits else ""),
            f"frames    {sum(self.lengths)}{spread}" + (f", at {source.fps:g} a second" if source.fps else ""),
            f"cameras   {len(self.cameras)}",
            *(f"  {name:{width}}  {source.cameras[name][1]}x{source.cameras[name][0]}" for name in self.cameras),
            f"columns   {len(source.columns)}",
            *(
                f"  {name:{width}}  {spec.dtype} {list(spec.shape) or 'scalar'}"
                for name, spec in source.columns.items()
            ),
            f"tasks     {len(self.tasks)}" + abridge([f"{n:4d} x {task!r}" for task, n in self.tasks.most_common()], 8),
        ]
        faults = self.findings.faults()
        doubts = {number: own for number, own in self.findings.flags.items() if number not in faults}
        lines = ["\n".join(lines).rstrip(), *(f"note      {note}" for note in self.findings.notes)]
        if doubts:
            lines.append(f"in doubt  {len(doubts)}{abridge(describe_flags(doubts))}")
        text = "\n".join(lines).rstrip()
        return text + (f"\nno task   {name_episodes(self.without_task)}" if self.without_task else "")


def _read_everything(episode: Episode, cameras: Sequence[str]) -> None:
    for name in episode.source.columns:
        episode.column(name)
    if gaps := find_gaps(episode):
        message = f"The timestamps of {episode} have a gap before step {gaps[0]} ({len(gaps)} in all): rows were lost."
        episode.source.note("gaps", f"{message} No chunk that is trained on will span one.")
    for camera in cameras:
        episode.probe_camera(camera)
        declared = episode.source.cameras[camera]
        for height, width in {frame.shape[:2] for frame in episode.iter_frames(camera)} - {declared}:
            message = f"Camera {camera!r} of {episode} has frames of {width}x{height}, not {declared[1]}x{declared[0]}."
            episode.source.note("frame size", message, episode.source.format != "videos")  # those may differ


def summarise(source: EpisodeSource, cameras: Sequence[str] | None = None, *, read_everything: bool = False) -> Summary:
    summary = Summary(source, list(cameras or source.cameras))
    source.require_cameras(summary.cameras)
    slow = read_everything or not source.random_access or len(source) > _QUIET_EPISODES
    for episode in track(source, "Reading", len(source), "episodes", enabled=slow):
        missing = episode.missing_files(summary.cameras)
        summary.missing_files += missing
        summary.splits.update([episode.split] if episode.split else [])
        try:
            summary.lengths.append(episode.length)
            if episode.task.strip():
                summary.tasks[episode.task] += 1
            else:
                summary.without_task.append(episode.index)
            if read_everything and not missing:
                _read_everything(episode, summary.cameras)
            elif not missing:
                for camera in summary.cameras:
                    episode.probe_camera(camera)
        except DatasetError as error:
            summary.faults.append(str(error))
    summary.missing_files = list(dict.fromkeys(summary.missing_files))
    summary.faults = list(dict.fromkeys(summary.faults))
    if read_everything and not (summary.missing_files or summary.faults):
        from robostage.core.checks.survey import check_dataset  # which loads OpenCV and scipy

        summary.findings = check_dataset(source, summary.cameras, doubts=True)
    return summary
