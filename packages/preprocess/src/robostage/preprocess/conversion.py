"""The stream of work in one process: threads decode, the device encodes full batches, and a thread writes."""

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
from robostage.preprocess.drafts import Draft, discard_episode, draft_episode, write_episode
from robostage.preprocess.encoder import Encoder
from robostage.preprocess.geometry import HEIGHT, WIDTH
from robostage.preprocess.layout import VIEWS
from robostage.preprocess.settings import DROID_FPS, PreprocessSettings
from robostage.preprocess.streams import merge
from robostage.preprocess.suites import Job

_CHUNK_FRAMES = 16
_BATCHES_AHEAD = 4
_WRITES_BEHIND = 4


@dataclass
class Tally:
    """What became of one process's episodes."""

    written: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)  # finished by an earlier run
    failures: list[str] = field(default_factory=list)
    frames: int = 0  # pictures that went through the encoder


@dataclass(frozen=True)
class _Frames:
    draft: Draft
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
    pieces: list[_Frames] = field(default_factory=list)
    completes: list[Draft] = field(default_factory=list)  # episodes with no frames in any later batch
    size: int = 0


# A reader sends an episode's frames and then its draft, or else only the result if there was nothing to encode.
type _Message = _Frames | Draft | _Result


class Conversion:
    """Converts jobs, counting in `tally` as it goes, so that the count outlives an error that stops it."""

    def __init__(
        self, settings: PreprocessSettings, encoder: Encoder, scaling_factor: float, adopted: Collection[str]
    ) -> None:
        self.tally = Tally()
        self._settings, self._encoder, self._scaling_factor, self._adopted = settings, encoder, scaling_factor, adopted

    def run(self, jobs: Sequence[Job], progress: Progress, workers: int) -> None:
        ahead = workers + _BATCHES_AHEAD * -(-self._encoder.batch_size // _CHUNK_FRAMES)
        writes: deque[Future[_Result]] = deque()
        started = time.monotonic()
        with (
            opencv_on_one_thread(),
            ThreadPoolExecutor(1, "robostage-writer") as writer,
            contextlib.closing(merge(self._read, jobs, workers=workers, ahead=ahead)) as messages,
        ):
            for batch in self._encode(self._batches(messages, progress)):
                writes.extend(writer.submit(self._write, draft) for draft in batch.completes)
                while writes and (writes[0].done() or len(writes) > _WRITES_BEHIND):
                    self._count(writes.popleft().result(), progress)
                if batch.size:
                    self.tally.frames += batch.size
                    rate = self.tally.frames / (time.monotonic() - started)
                    progress.advance(0, f"{self.tally.frames} frames at {rate:.{0 if rate >= 10 else 2}f}/s")
            for write in writes:
                self._count(write.result(), progress)

    def _read(self, job: Job, emit: Callable[[_Message], None]) -> None:
        try:
            episode = job.open()
            draft = draft_episode(job, episode, self._settings, adopted=job.suite.name in self._adopted)
            for view in VIEWS:
                self._read_view(draft, episode, view, emit)
        except DatasetError as error:
            discard_episode(job.entry)
            emit(_Result(job.entry.id, failure=str(error)))
        else:
            emit(draft if draft.views_to_encode else self._write(draft))

    def _read_view(self, draft: Draft, episode: Episode, view: int, emit: Callable[[_Message], None]) -> None:
        """Decode a view once, for the encoder and for its video, whichever of them needs it."""
        suite, entry = draft.job.suite, draft.job.entry

        def frames() -> Iterator[np.ndarray]:
            if view not in suite.recipe.views:
                yield from [np.zeros((HEIGHT, WIDTH, 3), np.uint8)] * draft.length
                return
            for number, chunk in enumerate(suite.recipe.frames(episode, view, _CHUNK_FRAMES)):
                if view in draft.missing_latents:
                    emit(_Frames(draft, view, number * _CHUNK_FRAMES, chunk))
                yield from chunk

        if view in draft.missing_videos:
            fps = suite.fps / suite.recipe.frame_stride if suite.fps else DROID_FPS
            write_video(entry.root / entry.video_name(view), frames(), fps)
        elif view in draft.views_to_encode:
            deque(frames(), maxlen=0)

    def _batches(self, messages: Iterable[_Message], progress: Progress) -> Iterator[_Batch]:
        """Fill each batch, from however many episodes it takes."""
        batch = _Batch()
        for message in messages:
            if isinstance(message, _Result):
                self._count(message, progress)
            elif isinstance(message, Draft):
                batch.completes.append(message)
            else:
                used = 0
                while used < len(message.pixels):
                    pixels = message.pixels[used : used + max(1, self._encoder.batch_size - batch.size)]
                    batch.pieces.append(_Frames(message.draft, message.view, message.start + used, pixels))
                    batch.size += len(pixels)
                    used += len(pixels)
                    if batch.size >= self._encoder.batch_size:
                        yield batch
                        batch = _Batch()
        yield batch

    def _encode(self, batches: Iterable[_Batch]) -> Iterator[_Batch]:
        """Yield each batch once its moments are in its drafts. A GPU gets the next before the last is collected."""
        running: deque[tuple[_Batch, Callable[[], np.ndarray] | None]] = deque()
        for batch in batches:
            running.append(
                (batch, self._encoder.start([piece.pixels for piece in batch.pieces]) if batch.size else None)
            )
            if len(running) > self._encoder.asynchronous:
                yield _collect(*running.popleft())
        while running:
            yield _collect(*running.popleft())

    def _write(self, draft: Draft) -> _Result:
        entry = draft.job.entry
        try:
            write_episode(draft, self._scaling_factor, self._settings.seed)
        except DatasetError as error:
            discard_episode(entry)
            return _Result(entry.id, failure=str(error))
        return _Result(entry.id, written=not draft.finished)

    def _count(self, result: _Result, progress: Progress) -> None:
        if result.failure is not None:
            self.tally.failures.append(f"{result.episode_id}: {result.failure}")
        else:
            (self.tally.written if result.written else self.tally.kept).append(result.episode_id)
        progress.advance()


def _collect(batch: _Batch, result: Callable[[], np.ndarray] | None) -> _Batch:
    if result is not None:
        moments, used = result(), 0
        for piece in batch.pieces:
            piece.draft.store(piece.view, piece.start, moments[used : used + len(piece.pixels)])
            used += len(piece.pixels)
    return batch
