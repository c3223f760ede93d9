"""The settings of the objectives that learn from pairs."""

from dataclasses import dataclass
from typing import Any

from robostage.core.settings import Settings, setting

_OF_PREFERENCE = ("beta", "loser_weight", "loser_cap", "label_smoothing", "max_chunks")


@dataclass(frozen=True)
class PairsConfig(Settings):
    """The preference loss has the form of PGPG's (arXiv 2610.25692), whose runs cap the loser at 0.2 to 0.5."""

    flag_prefix = "pairs."
    folders: tuple[str, ...] = setting((), "Outputs of `robostage pbrl build` to learn from.")
    datasets: tuple[str, ...] = setting((), "Where the pairs' datasets are now, if they have moved.")
    demonstration_share: float = setting(
        0.25, "clone_winners: the demonstrations' share of the samples.", at_least=0, below=1, shown_default="0.25"
    )
    beta: float = setting(0.02, "preference: higher stays nearer the starting policy.", above=0, shown_default="0.02")
    loser_weight: float = setting(0.25, "preference: the loser's weight.", at_least=0, shown_default="0.25")
    loser_cap: float = setting(
        0.3, "preference: the most that a loser's error at one step counts as changed.", above=0, shown_default="0.3"
    )
    label_smoothing: float = setting(
        0.0, "preference: the chance that a label is wrong.", at_least=0, below=0.5, shown_default="0"
    )
    max_chunks: int | None = setting(
        None, "preference: draw this many of a segment's chunks, to save memory.", at_least=1, shown_default="all"
    )

    def learning_settings(self, *, prefers: bool) -> dict[str, Any]:
        """Those that the objective reads, but for the paths. The pairs count by their content, so they may move."""
        unread = ("folders", "datasets", *(() if prefers else _OF_PREFERENCE))
        return {name: value for name, value in self.to_dict().items() if name not in unread}
