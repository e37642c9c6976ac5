"""The report's figures, each as wide as a paper's column."""

from functools import cache
from itertools import zip_longest
from typing import Any

import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullLocator

from facedist.report.entries import Entry, Floats, Scored, numbered
from facedist.report.style import INK, SMALL
from facedist.results import ExpressionResult, Result
from facedist.terminal import printable

# Okabe and Ito's colours, with a wine red for their yellow, which white paper hides.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#882255")
_DASHES = ("-", "-", "-", "-", (0, (4, 1.2)), (0, (4, 1.2)), (0, (1, 1)), (0, (4, 1, 1, 1)))
_GRAY = "#b9bdc2"
_WIDTH, _LEFT, _RIGHT = 4.6, 0.68, 0.16  # inches
_PANEL, _TITLE, _AXIS, _LEGEND_ROW = 2.3, 0.32, 0.5, 0.18
_LEGEND_POINTS, _HANDLE_POINTS = 72 * (_WIDTH - 0.2), 40
MAX_POINTS, _STRETCHES, _MAX_MARKERS = 600, 300, 25


class Painter:
    """Gives each model one look. There are few colours that everyone can tell apart, so only the best get one."""

    def __init__(self, entries: list[Entry], groups: list[dict[Entry, Scored]]) -> None:
        by_place = [entry for place in zip_longest(*groups) for entry in place if entry]
        leaders = list(dict.fromkeys([*by_place, *entries]))[: len(COLORS)] if entries[len(COLORS) :] else entries
        self._numbers = {entry: number for number, entry in enumerate(leaders)}
        labels = numbered([_shorten(entry.name, _LEGEND_POINTS - 1.5 * _HANDLE_POINTS) for entry in entries])
        self._labels = dict(zip(entries, labels, strict=True))

    def color(self, entry: Entry) -> str:
        return COLORS[self._numbers[entry]] if entry in self._numbers else _GRAY

    def roc(self, title: str, group: dict[Entry, Scored]) -> Figure:
        figure, axes = self._compare(list(group), f"ROC on {title}", "False accept rate", "True accept rate (%)")
        result = next(iter(group.values())).result
        least = 1 / max(10, result.num_pairs - result.num_genuine)
        for entry, scored in group.items():
            # Of the thresholds that give one FAR, the first is the lowest and accepts most.
            far, first = np.unique(np.maximum(scored.result.curves.far, least), return_index=True)
            axes.step(far, 100 * (1 - np.array(scored.result.curves.frr)[first]), where="post", **self._line(entry))
        axes.set(xscale="log", xlim=(least, 1))
        axes.xaxis.set_major_locator(LogLocator(numticks=12))
        axes.xaxis.set_minor_locator(NullLocator())
        # The axis ends where the coloured curves do, or a few poor models would squeeze them into one line.
        lines = [line for line in axes.lines if line.get_color() != _GRAY] or axes.lines
        depth = max(0.5, *(100 - float(np.asarray(line.get_ydata()).min()) for line in lines))
        axes.set_ylim(max(-2, 100 - 1.1 * depth), 100 + 0.02 * depth)
        return figure

    def scores(self, title: str, entry: Entry, result: Result, step: int | None, span: tuple[float, float]) -> Figure:
        """The histograms, above the error rates on the same axis of cosines."""
        figure, height = Figure(figsize=(_WIDTH, 4.3)), 1.45 / 4.3
        top, bottom = (figure.add_axes(_box(figure, inches, height)) for inches in (2.35, _AXIS))
        curves, color = result.curves, self.color(entry) if entry in self._numbers else INK
        self._caption(figure, entry, title if step is None else f"{title}, step {step:,}")
        # A few hundred pairs would be noise in all of the result's bins.
        fewest = min(result.num_genuine, result.num_pairs - result.num_genuine)
        starts = np.arange(0, len(curves.genuine), 5 if fewest < 1000 else 2 if fewest < 10_000 else 1)
        edges = np.array(curves.edges)[[*starts, -1]]
        for label, counts, ink in (("Impostor", curves.impostor, INK), ("Genuine", curves.genuine, color)):
            shares = 100 * np.add.reduceat(counts, starts) / sum(counts)
            fill = (ink, 0.15 if label == "Impostor" else 0.45)
            top.stairs(shares, edges, fill=True, facecolor=fill, edgecolor=ink, linewidth=0.8, label=label)
        top.set(xlim=span, ylabel="Pairs of that kind (%)", ymargin=0.25)
        top.tick_params(labelbottom=False)
        top.legend(loc="upper right", ncols=2, borderaxespad=0)
        bottom.plot(curves.thresholds, 100 * np.array(curves.far), color=INK, linestyle="--", label="FAR")
        bottom.plot(curves.thresholds, 100 * np.array(curves.frr), color=color, label="FRR")
        point = f"EER {result.eer:.2%} at {result.eer_threshold:.3f}"
        bottom.plot(result.eer_threshold, 100 * result.eer, "o", ms=5, c="black", mfc="white", label=point)
        bottom.set(xlim=span, ylim=(-4, 104), xlabel="Cosine, and threshold on it", ylabel="Error rate (%)")
        if 0 < result.eer < 0.05:  # on a linear axis the crossing would lie on the floor
            bottom.set(yscale="log", ylim=(result.eer, 130))
            bottom.yaxis.set_major_formatter("{x:g}")
            bottom.yaxis.set_minor_locator(NullLocator())
        bottom.legend(loc="lower right", bbox_to_anchor=(1, 0.98), ncols=3, borderaxespad=0)
        for axes in (top, bottom):
            axes.axvline(result.eer_threshold, color=INK, linewidth=0.6, linestyle=":", ymax=0.85 if axes is top else 1)
        return figure

    def confusion(self, title: str, entry: Entry, result: ExpressionResult) -> Figure:
        figure, counts = Figure(figsize=(_WIDTH, 4.3)), np.array(result.confusion_matrix, float)
        axes, shares = figure.add_axes((0.22, 0.19, 0.74, 0.7)), counts / counts.sum(1, keepdims=True).clip(1)
        self._caption(figure, entry, f"{title}: accuracy {result.accuracy:.1%}")
        axes.pcolormesh(shares, cmap="Blues", vmin=0, vmax=1)
        for (row, column), share in np.ndenumerate(shares):
            text, ink = f"{counts[row, column]:,.0f}", "white" if share > 0.55 else "black"
            axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", size=SMALL, c=ink)
        places, labels = np.arange(len(counts)) + 0.5, [_shorten(printable(label), 48) for label in result.labels]
        axes.set_xticks(places, labels, rotation=40, ha="right", parse_math=False)
        axes.set_yticks(places, labels, parse_math=False)
        axes.set(xlabel="Answer", ylabel="Label", ylim=(len(counts), 0))
        axes.grid(False)
        return figure

    def progress(
        self,
        title: str,
        label: str,
        series: dict[Entry, tuple[Floats, Floats]],
        *,
        log: bool = False,
        reach: tuple[float, ...] = (),
        marks: dict[Entry, Floats] | None = None,
    ) -> Figure:
        """Values by step. The axis takes in the values of `reach`. `marks` are steps to cross on the top edge."""
        figure, axes = self._compare(list(series), title, "Step", label)
        for entry, (steps, values) in series.items():
            line = self._line(entry)
            if len(steps) > MAX_POINTS:
                steps, values, lowest, highest = thin(steps, values)
                if np.nanmax(highest - lowest) > 0.02 * (np.nanmax(highest) - np.nanmin(lowest)):  # or none would show
                    fill, rim = (line["color"], 0.15), (line["color"], 0.6)
                    axes.fill_between(steps, lowest, highest, fc=fill, ec=rim, lw=0.4, zorder=line["zorder"] - 0.5)
            known = np.isfinite(np.pad(values, 1, constant_values=np.nan))
            alone = known[1:-1] & ~known[:-2] & ~known[2:]  # a line needs two points
            few = len(steps) <= _MAX_MARKERS and len(series) <= len(COLORS)
            axes.plot(steps, values, marker="o", markevery=None if few else alone, **line)
        for entry, steps in (marks or {}).items():
            steps = thin(steps, steps)[0] if len(steps) > _STRETCHES else steps
            edge = axes.get_xaxis_transform()
            axes.plot(steps, np.full(len(steps), 0.98), "x", ms=4, color=self.color(entry), transform=edge)
        axes.update_datalim([(0, value) for value in reach])
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set_xlim(left=-0.02 * axes.get_xlim()[1], right=max(1, axes.get_xlim()[1]))
        if log:
            axes.set_yscale("log")
            axes.yaxis.set_minor_locator(NullLocator())
        return figure

    def bands(
        self, title: str, x_label: str, y_label: str, series: dict[Entry, tuple[Floats, Floats, Floats]]
    ) -> Figure:
        """Means, each in a band of its spread. Grey lines have none, or they would hide the others."""
        figure, axes = self._compare(list(series), title, x_label, y_label)
        for entry, (places, means, spreads) in series.items():
            if len(places) > MAX_POINTS:
                spreads = thin(places, spreads)[1]
                places, means, *_ = thin(places, means)
            line = self._line(entry)
            if entry in self._numbers:
                axes.fill_between(places, means - spreads, means + spreads, fc=(line["color"], 0.15), lw=0, zorder=2.5)
            few = len(places) <= _MAX_MARKERS and entry in self._numbers
            axes.plot(places, means, marker="o" if few or len(places) == 1 else "", **line)
        axes.set_xlim(left=-0.02 * axes.get_xlim()[1])
        return figure

    def _caption(self, figure: Figure, entry: Entry, where: str) -> None:
        figure.text(0.5, 0.965, self._labels[entry], ha="center", size=SMALL + 1, parse_math=False)
        figure.text(0.5, 0.93, _shorten(where, _LEGEND_POINTS), ha="center", size=SMALL, c=INK, parse_math=False)

    def _line(self, entry: Entry) -> dict[str, Any]:
        if entry not in self._numbers:
            return {"color": _GRAY, "linewidth": 0.7, "zorder": 2}
        return {"color": self.color(entry), "linestyle": _DASHES[self._numbers[entry]], "zorder": 3}

    def _compare(self, entries: list[Entry], title: str, x_label: str, y_label: str) -> tuple[Figure, Axes]:
        """Axes above a legend of `entries`. Laid out by hand: matplotlib's layouts draw everything twice."""
        named = [entry for entry in self._numbers if entry in entries]
        others = [entry for entry in entries if entry not in named]
        labels = [self._labels[entry] for entry in named + others[:1]]
        if others[1:]:
            labels[-1] = f"{len(others)} others"
        widest = max(_points(label, SMALL) for label in labels) + _HANDLE_POINTS
        rows = -(-len(labels) // max(1, int(_LEGEND_POINTS // widest)))
        below = _AXIS + _LEGEND_ROW * rows + 0.08
        figure = Figure(figsize=(_WIDTH, below + _PANEL + _TITLE))
        axes = figure.add_axes(_box(figure, below, _PANEL / figure.get_figheight()))
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.set_title(_shorten(title, 72 * (_WIDTH - _LEFT) * SMALL / 9.5), parse_math=False)
        handles = [Line2D([], [], **self._line(entry)) for entry in named + others[:1]]
        # The names go in afterwards, because matplotlib 3.9 drops one that starts with an underscore.
        legend = figure.legend(handles, ["x"] * len(labels), loc="lower center", ncols=-(-len(labels) // rows))
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set(text=label, parse_math=False)
        return figure, axes


def thin(steps: Floats, values: Floats) -> tuple[Floats, Floats, Floats, Floats]:
    """The middle step, and the mean, least and greatest value, of each of a few hundred stretches."""
    edges = np.linspace(steps[0], steps[-1], _STRETCHES, endpoint=False)
    starts = np.unique(np.searchsorted(steps, edges))
    known = np.isfinite(values)
    with np.errstate(invalid="ignore"):
        means = np.add.reduceat(np.where(known, values, 0), starts) / np.add.reduceat(known, starts)
    middles = (steps[starts] + np.maximum.reduceat(steps, starts)) / 2
    return middles, means, np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)


def _box(figure: Figure, inches_below: float, height: float) -> tuple[float, float, float, float]:
    return _LEFT / _WIDTH, inches_below / figure.get_figheight(), 1 - (_LEFT + _RIGHT) / _WIDTH, height


@cache
def _points(text: str, size: float) -> float:
    return text_to_path.get_text_width_height_descent(text, font_manager.FontProperties(size=size), ismath=False)[0]


def _shorten(text: str, points: float) -> str:
    """Without its middle, if it is wider than `points` in the legend's type."""
    short, keep = text, min(len(text) // 2, 60)
    while len(short) > 120 or _points(short, SMALL) > points:
        short, keep = f"{text[:keep]}\N{HORIZONTAL ELLIPSIS}{text[len(text) - keep :]}", keep - 1
    return short
