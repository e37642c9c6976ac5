"""What a report says, in order: a summary, each benchmark, and the training."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

import numpy as np
from matplotlib.figure import Figure

from facedist.report import tables
from facedist.report.entries import Benchmark, Columns, Entry, Floats, Scored, numbered
from facedist.report.figures import COLORS, MAX_POINTS, Painter
from facedist.report.tables import Table
from facedist.terminal import printable

# A score's title, the label of its axis, and its factor.
_PROGRESS = {
    "accuracy": ("Accuracy", "Accuracy (%)", 100),
    "f1": ("F1", "F1", 1),
    "auc": ("AUC", "Area under the ROC", 1),
    "eer": ("EER", "Equal error rate (%)", 100),
    "impostor_cosine": ("Impostor cosine", "Mean cosine of different people", 1),
}
_LOSSES = {"loss_margin": "Margin loss", "loss_attributes": "Attribute loss", "loss_text": "Contrastive loss"}
_COLLAPSE = "Near 0 is healthy. Near 1, the {} have collapsed."


@dataclass
class Plot:
    name: str  # of its file
    draw: Callable[[], Figure]
    description: str  # for those who cannot see it
    caption: str = ""


@dataclass
class Part:
    title: str = ""
    table: Table | None = None
    plots: list[Plot] = field(default_factory=list)


@dataclass
class Section:
    name: str
    title: str
    text: str
    parts: list[Part]


def make_sections(
    entries: list[Entry], groups: dict[Benchmark, dict[Entry, Scored]], painter: Painter
) -> Iterator[Section]:
    titles = numbered([benchmark.title for benchmark in groups])
    if len(groups) > 1:
        table = tables.summary_table(entries, dict(zip(titles, groups.values(), strict=True)))
        yield Section("summary", "Summary", "", [Part(table=table)])
    for name, title, (benchmark, group) in zip(file_names(titles), titles, groups.items(), strict=True):
        text = (
            f"Protocol: {benchmark.protocol}. {benchmark.num_genuine:,} genuine and "
            f"{benchmark.num_pairs - benchmark.num_genuine:,} impostor pairs."
        )
        if sum(other.title == benchmark.title for other in groups) > 1:
            text += " Another benchmark here has this name but other pairs or another protocol: do not compare them."
        yield Section(f"on-{name}", title, text, list(_benchmark_parts(name, title, group, painter)))
    if runs := [entry for entry in entries if entry.run]:
        part = Part(table=tables.runs_table(runs), plots=list(_training_plots(runs, painter)))
        yield Section("training", "Training", "", [part])
    if plots := list(_supervision_plots(entries, painter)):
        text = "Each loss is before its share. An accuracy is over the training images that have that label."
        yield Section("attributes", "Attributes and text", text, [Part(plots=plots)])


def file_names(names: list[str]) -> list[str]:
    words = ["-".join(re.findall(r"\w+", name)).encode()[:80].decode(errors="ignore") for name in names]
    return numbered([word or "unnamed" for word in words], "{}-{}")


def _benchmark_parts(name: str, title: str, group: dict[Entry, Scored], painter: Painter) -> Iterator[Part]:
    caption = "Of all pairs together. The axis starts at one false accept, so the left end rests on a few pairs."
    roc = Plot(f"{name}-roc", partial(painter.roc, title, group), f"ROC on {title}", caption)
    table, plots = tables.results_table(f"{name}-results", group), []
    shown = list(group)[: len(COLORS)]
    span = _span([group[entry] for entry in shown])
    for entry, file_name in zip(shown, file_names([entry.name for entry in shown]), strict=True):
        draw = partial(painter.scores, title, entry, group[entry].result, group[entry].step, span)
        plots.append(Plot(f"{name}-scores-{file_name}", draw, f"Histograms, FAR and FRR of {entry.name} on {title}"))
    if len(group) <= 2:  # one row holds them all
        yield Part(table=table, plots=[roc, *plots])
    else:
        yield Part(table=table, plots=[roc])
        yield Part("Scores and thresholds" + f" of the best {len(shown)}" * (len(shown) < len(group)), plots=plots)

    plots = []
    for score, (heading, label, factor) in _PROGRESS.items():
        histories = {entry: [(row["step"], row[score]) for row in scored.history] for entry, scored in group.items()}
        arrays = {entry: np.array(rows, float).T for entry, rows in histories.items() if rows}
        if series := _known({entry: (steps, factor * values) for entry, (steps, values) in arrays.items()}):
            reach, caption = ((0, 1), _COLLAPSE.format("embeddings")) if score == "impostor_cosine" else ((), "")
            draw = partial(painter.progress, f"{heading} on {title}", label, series, reach=reach)
            plots.append(Plot(f"{name}-{score.replace('_', '-')}", draw, f"{heading} on {title} by step", caption))
    if plots:
        yield Part("During training", tables.ranking_table(f"{name}-ranking", group), plots)


def _span(models: list[Scored]) -> tuple[float, float]:
    """The cosines that any of them gave, so that their figures share an axis."""
    edges = []
    for curves in (scored.result.curves for scored in models):
        filled = np.flatnonzero(np.add(curves.genuine, curves.impostor))
        edges += [curves.edges[filled[0]], curves.edges[filled[-1] + 1]]
    margin = 0.02 * (max(edges) - min(edges)) or 0.01
    return min(edges) - margin, max(edges) + margin


def _known(series: dict[Entry, tuple[Floats, Floats]]) -> dict[Entry, tuple[Floats, Floats]]:
    return {entry: (steps, values) for entry, (steps, values) in series.items() if np.isfinite(values).any()}


def _training_plots(entries: list[Entry], painter: Painter) -> Iterator[Plot]:
    def of(tables: dict[Entry, Columns], column: str) -> dict[Entry, tuple[Floats, Floats]]:
        return _known({entry: (rows["step"], rows[column]) for entry, rows in tables.items()})

    logged = {entry: entry.run.logged for entry in entries if entry.run}
    if losses := of(logged, "loss"):
        skipped = {entry: rows["step"][rows["skipped_steps"] > 0] for entry, rows in logged.items()}
        thinned = any(len(steps) > MAX_POINTS for steps, _ in losses.values())
        caption = "The line is a local mean, and the band reaches the extremes." if thinned else ""
        if any(map(len, skipped.values())):
            caption += " Crosses mark skipped steps."
        values = np.concatenate([values for _, values in losses.values()])
        log = bool(np.nanmax(values) > 100 * np.nanmedian(values) > 0)  # one spike would flatten the rest
        draw = partial(painter.progress, "Training loss", "Loss", losses, log=log, marks=skipped)
        yield Plot("loss", draw, "Loss by step", caption)
    caption = "Runs with the same rates cover one another." if entries[1:] else ""
    for column, part in (("lr_backbone", "backbone"), ("lr_centers", "class centres")):
        if rates := of(logged, column):
            peaks = [peak for _, values in rates.values() if (peak := np.nanmax(values)) > 0]
            log = bool(peaks and max(peaks) > 30 * min(peaks))
            draw = partial(painter.progress, f"Learning rate of the {part}", "Learning rate", rates, log=log)
            yield Plot(column.replace("_", "-"), draw, f"Learning rate of the {part} by step", caption)
    if cosines := of({entry: entry.run.evaluated for entry in entries if entry.run}, "eval/center_cosine"):
        draw = partial(painter.progress, "Centre cosine", "Mean cosine of class centres", cosines, reach=(0, 1))
        yield Plot("center-cosine", draw, "Centre cosine by step", _COLLAPSE.format("centres"))


def _supervision_plots(entries: list[Entry], painter: Painter) -> Iterator[Plot]:
    runs = {entry: entry.run.supervised for entry in entries if entry.run}
    names = sorted(dict.fromkeys(chain(*runs.values())), key=lambda name: name not in _LOSSES)
    for name, file_name in zip(names, file_names(names), strict=True):
        title = _LOSSES.get(name) or f"Accuracy of {printable(name.partition('/')[2])}"
        label, factor = ("Loss", 1) if name in _LOSSES else ("Accuracy (%)", 100)
        series = {entry: (own[name]["step"], factor * own[name][name]) for entry, own in runs.items() if name in own}
        yield Plot(f"training-{file_name}", partial(painter.progress, title, label, series), f"{title} by step")
