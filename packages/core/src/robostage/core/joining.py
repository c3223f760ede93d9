"""Several datasets under one numbering of episodes, for a training mixture and for a merged conversion."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from robostage.core.episodes import Episode, EpisodeSource

DATASET_STRIDE = 1_000_000  # episode n of the k-th extra dataset has the number k * DATASET_STRIDE + n


class Members:
    """The datasets that are joined, each of whose own numbers must be below `DATASET_STRIDE`."""

    def __init__(self, sources: Sequence[EpisodeSource]) -> None:
        self.sources = sources
        self.indices = [place * DATASET_STRIDE + n for place, source in enumerate(sources) for n in source.indices]
        self._positions = [{number: place for place, number in enumerate(source.indices)} for source in sources]

    def find(self, index: int) -> tuple[int, Episode]:
        """The place of the dataset that has this episode, and its own handle on it."""
        place, number = divmod(index, DATASET_STRIDE)
        return place, self.sources[place][self._positions[place][number]]


class JoinedEpisode(Episode):
    """A member's episode under the joined source's number. `cameras` go from that source's names to the member's."""

    def __init__(self, source: EpisodeSource, index: int, own: Episode, cameras: Mapping[str, str]) -> None:
        super().__init__(source, index, split=own.split)
        self._own, self._cameras = own, cameras

    def __str__(self) -> str:
        return str(self._own)

    @property
    def length(self) -> int:
        return self._own.length

    @property
    def task(self) -> str:
        return self._own.task

    def _column(self, name: str) -> np.ndarray:
        return self._own.column(name)

    def _frames(self, camera: str, indices: np.ndarray) -> Iterator[np.ndarray]:
        return self._own.iter_frames(self._cameras[camera], indices)

    def _camera_fingerprint(self, camera: str) -> str:
        return self._own.camera_fingerprint(self._cameras[camera])
