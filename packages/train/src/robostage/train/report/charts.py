"""The report's charts. They use no pyplot, so they need no display and leave no global state."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from robostage.core.robot.speeds import Auto, spell_speed
from robostage.train.evaluation.scores import Interval, Score
from robostage.train.report.project import Run

_MARKERS = "osD^v<>Ph*"
_LINES = ("-", "--", ":", "-.")
_MAX_MARKED_POINTS = 30
_MAX_LABELLED_CURVES = 3
_DODGE = 0.03  # the share of the speed axis over which the series' error bars are spread


@dataclass(frozen=True)
class Series:
    """One line. `run` numbers the colour, which a run keeps in every chart, and `variant` the dashes."""

    label: str
    run: int
    variant: int
    scores: Sequence[Score]
    rate: float  # steps a second
    is_pooled: bool = False  # its intervals then run from the lowest seed to the highest

    @property
    def constant(self) -> list[tuple[float, Score]]:
        return [(score.speed, score) for score in self.scores if not isinstance(score.speed, Auto)]


def success_chart(series: Sequence[Series]) -> Figure:
    figure, axes = _speed_axes(series, "Success by commanded speed", f"Success, with {_bars(series)}")
    axes.set_ylim(-0.04, 1.04)
    axes.yaxis.set_major_formatter("{x:.0%}")
    _legend(figure, _draw(axes, series, lambda score: (score.success_rate, score.success_interval)))
    return figure


def realised_chart(series: Sequence[Series]) -> Figure:
    figure, axes = _speed_axes(series, "Realised against commanded speed", f"Realised speed, with {_bars(series)}")
    speeds = _speeds(series)
    ends = [speeds[0] * 0.9, speeds[-1] * 1.05]
    band = axes.fill_between(ends, [0.9 * end for end in ends], [1.1 * end for end in ends], color="0.92", lw=0)
    axes.plot(ends, ends, color="0.55", lw=0.8)
    entries = _draw(axes, series, lambda score: (score.realised_speed, score.realised_interval))
    realised = [score.realised_speed for one in series for _, score in one.constant if score.realised_speed is not None]
    if not realised:
        axes.text(0.05, 0.92, "No start succeeded at 1x", transform=axes.transAxes)
    # A wide interval from two or three starts would otherwise flatten everything else.
    axes.set_ylim(0, 1.15 * max(ends[1], *realised, 0))
    axes.yaxis.set_major_formatter("{x:g}x")
    _legend(figure, [*entries, (band, "within 10% of the command")])
    return figure


def time_chart(series: Sequence[Series]) -> Figure:
    """The constant speeds are a curve. Where auto lies above it and to its left, choosing the speed has paid."""
    figure, axes = _axes("Success against time", "Mean seconds to success", f"Success, with {_bars(series)}")
    axes.set_ylim(-0.04, 1.09)
    axes.yaxis.set_major_formatter("{x:.0%}")
    entries = []
    for one in series:
        style, curve = _style(one.run, one.variant), []
        for score in one.scores:
            if score.mean_steps_to_success is None or score.success_rate is None or score.success_interval is None:
                continue
            point = score.mean_steps_to_success / one.rate, score.success_rate
            axes.vlines(point[0], *score.success_interval, color=style["color"], lw=1, alpha=0.6)
            if isinstance(score.speed, Auto):
                [star] = axes.plot(
                    *point, "*", color=style["color"], markersize=13, markeredgecolor="k", mew=0.5, zorder=3
                )
                entries.append((star, f"{one.label}, {spell_speed(score.speed)}"))
                continue
            curve.append(point)
            if len(series) <= _MAX_LABELLED_CURVES and len(one.constant) > 1:
                axes.annotate(
                    spell_speed(score.speed),
                    point,
                    (4, -9),
                    textcoords="offset points",
                    fontsize=7,
                    color=style["color"],
                )
        entries.append((axes.plot([x for x, _ in curve], [y for _, y in curve], **style)[0], one.label))
    axes.set_xlim(left=0)
    _legend(figure, entries)
    return figure


def loss_chart(runs: Sequence[Run], metric: str, title: str) -> Figure | None:
    """One curve for each run that logged `metric`; None if none did."""
    curves = [(number, run, points) for number, run in enumerate(runs) if (points := run.curve(metric))]
    if not curves:
        return None
    figure, axes = _axes(title, "Step", "Loss")
    entries = []
    for number, run, points in curves:
        style = _style(number, 0)
        if len(points) > _MAX_MARKED_POINTS:
            style["marker"] = ""
        entries.append((axes.plot(*zip(*points, strict=True), **style)[0], run.label))
    values = [value for *_, points in curves for _, value in points]
    if min(values) > 0 and max(values) > 10 * min(values):
        axes.set_yscale("log")
        if max(values) < 1000 * min(values):  # powers of ten alone would leave few labels
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
    _legend(figure, entries)
    return figure


def _bars(series: Sequence[Series]) -> str:
    kinds = ("range of seeds" if one.is_pooled else "95% interval" for one in series)
    return " or ".join(dict.fromkeys(kinds))


def _axes(title: str, x: str, y: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(5.4, 4.3), layout="constrained")
    axes = figure.subplots()
    axes.set(title=title, xlabel=x, ylabel=y, axisbelow=True)
    axes.grid(color="0.88", lw=0.6)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _speeds(series: Sequence[Series]) -> list[float]:
    return sorted({speed for one in series for speed, _ in one.constant})


def _speed_axes(series: Sequence[Series], title: str, y: str) -> tuple[Figure, Axes]:
    figure, axes = _axes(title, "Commanded speed", y)
    speeds = _speeds(series)
    span = speeds[-1] - speeds[0]
    if len(speeds) <= 7 and all(later - earlier >= span / 12 for earlier, later in pairwise(speeds)):
        axes.set_xticks(speeds)
    axes.set_xlim(speeds[0] * 0.9 - 0.05, speeds[-1] * 1.05)
    axes.xaxis.set_major_formatter("{x:g}x")
    return figure, axes


def _style(run: int, variant: int) -> dict[str, Any]:
    return {
        "color": colormaps["tab10"](run % 10),
        "marker": _MARKERS[(run + run // 10) % len(_MARKERS)],
        "linestyle": _LINES[variant % len(_LINES)],
        "markersize": 4,
        "linewidth": 1.4,
    }


def _draw(
    axes: Axes, series: Sequence[Series], pick: Callable[[Score], tuple[float | None, Interval | None]]
) -> list[tuple[Any, str]]:
    speeds, entries = _speeds(series), []
    for place, one in enumerate(series):
        shift = _DODGE * (speeds[-1] - speeds[0] or 0.2) * (place - (len(series) - 1) / 2) / len(series)
        style = _style(one.run, one.variant)
        points = [(speed + shift, *pick(score)) for speed, score in one.constant]
        for x, _, interval in points:
            if interval is not None:
                axes.vlines(x, *interval, color=style["color"], lw=1, alpha=0.6)
        heights = [float("nan") if value is None else value for _, value, _ in points]
        entries.append((axes.plot([x for x, *_ in points], heights, **style)[0], one.label))
    return entries


def _legend(figure: Figure, entries: Sequence[tuple[Any, str]]) -> None:
    handles, labels = zip(*entries, strict=True)
    columns = 2 if max(map(len, labels)) <= 34 else 1
    legend = figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False, fontsize=8)
    for text in legend.get_texts():
        text.set_parse_math(False)  # a run's name may hold dollar signs
    figure.set_figheight(figure.get_figheight() + 0.17 * (len(labels) / columns - 1))
