"""One rank's work: threads decode, the device encodes full batches, and a thread writes."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from robostage.core.devices import opencv_on_one_thread
from robostage.core.episodes import Episode
from robostage.core.errors import DatasetError
from robostage.core.progress import Progress
from robostage.core.video import write_video
from robostage.preprocess.encoding.encoder import Encoder
from robostage.preprocess.layout import VIEWS
from robostage.preprocess.reading.geometry import HEIGHT, WIDTH
from robostage.preprocess.reading.suites import Job
from robostage.preprocess.reading.threads import interleave
from robostage.preprocess.settings import DROID_FPS, PreprocessSettings
from robostage.preprocess.writing.pending import PendingEpisode, discard_episode, prepare_episode, write_episode

_CHUNK_FRAMES = 16
_BATCHES_AHEAD = 4
_WRITES_BEHIND = 4


@dataclass
class Outcomes:
    """What became of one rank's episodes."""

    written: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)  # finished by an earlier run
    failures: list[str] = field(default_factory=list)
    frames: int = 0  # pictures that went through the encoder


@dataclass(frozen=True)
class _Chunk:
    """Consecutive frames of one view, from frame `start` on."""

    pending: PendingEpisode
    view: int
    start: int
    pixels: np.ndarray


@dataclass(frozen=True)
class _Result:
    episode_id: str
    written: bool = False
    failure: str | None = None


@dataclass
class _Batch:
    chunks: list[_Chunk] = field(default_factory=list)
    completes: list[PendingEpisode] = field(default_factory=list)  # episodes with no frames in any later batch
    size: int = 0


# A decoding thread sends an episode's chunks and then the episode, or only a result if there is nothing to encode.
type _Message = _Chunk | PendingEpisode | _Result


class Conversion:
    """Converts jobs. `outcomes` is updated as it goes, so it is still right after an error stops the run."""

    def __init__(
        self, settings: PreprocessSettings, encoder: Encoder, scaling_factor: float, legacy: Collection[str]
    ) -> None:
        self.outcomes = Outcomes()
        self._settings, self._encoder, self._scaling_factor, self._legacy = settings, encoder, scaling_factor, legacy

    def run(self, jobs: Sequence[Job], progress: Progress, workers: int) -> None:
        ahead = workers + _BATCHES_AHEAD * -(-self._encoder.batch_size // _CHUNK_FRAMES)
        writes: deque[Future[_Result]] = deque()
        started = time.monotonic()
        with (
            opencv_on_one_thread(),
            ThreadPoolExecutor(1, "robostage-writer") as writer,
            contextlib.closing(interleave(self._read, jobs, workers=workers, ahead=ahead)) as messages,
        ):
            for batch in self._encode(self._batches(messages, progress)):
                writes.extend(writer.submit(self._write, pending) for pending in batch.completes)
                while writes and (writes[0].done() or len(writes) > _WRITES_BEHIND):
                    self._count(writes.popleft().result(), progress)
                if batch.size:
                    self.outcomes.frames += batch.size
                    rate = self.outcomes.frames / (time.monotonic() - started)
                    progress.advance(0, f"{self.outcomes.frames} frames at {rate:.{0 if rate >= 10 else 2}f}/s")
            for write in writes:
                self._count(write.result(), progress)

    def _read(self, job: Job, emit: Callable[[_Message], None]) -> None:
        try:
            episode = job.open()
            pending = prepare_episode(job, episode, self._settings, legacy=job.suite.name in self._legacy)
            for view in VIEWS:
                self._read_view(pending, episode, view, emit)
        except DatasetError as error:
            discard_episode(job.entry)
            emit(_Result(job.entry.id, failure=str(error)))
        else:
            emit(pending if pending.views_to_encode else self._write(pending))

    def _read_view(
        self, pending: PendingEpisode, episode: Episode, view: int, emit: Callable[[_Message], None]
    ) -> None:
        """Decode a view once, for the encoder and for its video, whichever of them needs it."""
        suite, entry = pending.job.suite, pending.job.entry

        def frames() -> Iterator[np.ndarray]:
            if view not in suite.mapping.views:
                yield from [np.zeros((HEIGHT, WIDTH, 3), np.uint8)] * pending.length
                return
            for number, chunk in enumerate(suite.mapping.frames(episode, view, _CHUNK_FRAMES)):
                if view in pending.missing_latents:
                    emit(_Chunk(pending, view, number * _CHUNK_FRAMES, chunk))
                yield from chunk

        if view in pending.missing_videos:
            fps = suite.fps / suite.mapping.frame_stride if suite.fps else DROID_FPS
            write_video(entry.video_path(view), frames(), fps)
        elif view in pending.views_to_encode:
            deque(frames(), maxlen=0)

    def _batches(self, messages: Iterable[_Message], progress: Progress) -> Iterator[_Batch]:
        """Fill each batch, from however many episodes it takes."""
        batch = _Batch()
        for message in messages:
            if isinstance(message, _Result):
                self._count(message, progress)
            elif isinstance(message, PendingEpisode):
                batch.completes.append(message)
            else:
                used = 0
                while used < len(message.pixels):
                    pixels = message.pixels[used : used + max(1, self._encoder.batch_size - batch.size)]
                    batch.chunks.append(_Chunk(message.pending, message.view, message.start + used, pixels))
                    batch.size += len(pixels)
                    used += len(pixels)
                    if batch.size >= self._encoder.batch_size:
                        yield batch
                        batch = _Batch()
        yield batch

    def _encode(self, batches: Iterable[_Batch]) -> Iterator[_Batch]:
        """Yield each batch once its moments are stored. A GPU is given the next batch before this waits for one."""
        running: deque[tuple[_Batch, Callable[[], np.ndarray] | None]] = deque()
        for batch in batches:
            pixels = [chunk.pixels for chunk in batch.chunks]
            running.append((batch, self._encoder.start(pixels) if pixels else None))
            if len(running) > self._encoder.asynchronous:
                yield _collect(*running.popleft())
        while running:
            yield _collect(*running.popleft())

    def _write(self, pending: PendingEpisode) -> _Result:
        entry = pending.job.entry
        try:
            write_episode(pending, self._scaling_factor, self._settings.seed)
        except DatasetError as error:
            discard_episode(entry)
            return _Result(entry.id, failure=str(error))
        return _Result(entry.id, written=not pending.finished)

    def _count(self, result: _Result, progress: Progress) -> None:
        if result.failure is not None:
            self.outcomes.failures.append(f"{result.episode_id}: {result.failure}")
        else:
            (self.outcomes.written if result.written else self.outcomes.kept).append(result.episode_id)
        progress.advance()


def _collect(batch: _Batch, result: Callable[[], np.ndarray] | None) -> _Batch:
    if result is not None:
        moments, used = result(), 0
        for chunk in batch.chunks:
            chunk.pending.store(chunk.view, chunk.start, moments[used : used + len(chunk.pixels)])
            used += len(chunk.pixels)
    return batch
