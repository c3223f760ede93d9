"""The largest dataset that is read. A size past these is far more likely a damaged number than a real one."""

from robostage.core.errors import DatasetError

EPISODES = 5_000_000
STEPS = 1_000_000  # in an episode
WIDTH = 1 << 20  # numbers in one step of a column
NUMBERS = 1 << 29  # in one column of an episode, or in one chunk that has to be unpacked whole
FRAME_SIDE = 8192


def require_within(limit: int, size: int, what: str, where: object) -> None:
    """Call this before allocating by a size that a file declares."""
    if size > limit:
        raise DatasetError(
            f"{where} has {size:,} {what}, and robostage reads up to {limit:,}.",
            "If that is true, split or shrink the data. If not, the file is damaged: export it again.",
        )


def require_frame_size(size: tuple[int, int], where: object) -> None:
    require_within(FRAME_SIDE, max(size), "pixels on a side of its frames", where)
