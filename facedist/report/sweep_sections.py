"""What a sweep's page says: every point, then the runs grouped by each axis in turn."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from facedist.config.dotted import label
from facedist.report.entries import Entry
from facedist.report.figures import Painter
from facedist.report.sections import Part, Plot, Section, file_names
from facedist.report.sweep_summary import Group, Summary, sweep_table

_LABELS = {"auc": "AUC", "loss": "Loss", "epoch": "Epoch", "seconds": "Training time (s)"}
_WITH_SCORES = [("auc", "epoch"), ("auc", "seconds"), ("loss", "epoch")]
_WITHOUT_SCORES = [("loss", "epoch"), ("loss", "seconds")]


def sweep_sections(summary: Summary) -> tuple[list[Section], dict[Entry, str]]:
    """With the colour of each row."""
    axes = summary.axes
    points = [
        replace(point, entry=Entry(", ".join(map(label, point.values.values())) or point.entry.name, summary.folder))
        for point in summary.ranked
    ]
    done = f"{sum(len(point.finished) for point in points):,} of {len(summary.runs):,} runs are finished and counted."
    text = f"{done} A line is the mean over a point's seeds, and its band one standard deviation to each side."
    chapters = [("points", "Every point", ", ".join(axes) or "Point", text, points)]
    for name, axis in zip(file_names(axes), axes, strict=True):
        groups = summary.by_value(axis)
        text = "Each value pools its runs at all values of the other axes, so the band includes their effect."
        if any(len(point.finished) != len(points[0].finished) for point in points):
            text += " The points have unequal numbers of finished runs, so the values do not compare fairly."
        if 1 < len(groups) < len(points):  # or it would say nothing new
            chapters.append((f"by-{name}", f"By {axis}", axis, text, groups))
    sections = []
    colors: dict[Entry, str] = {}
    for name, title, subject, text, groups in chapters:
        painter = Painter([group.entry for group in groups], [])
        colors |= {group.entry: painter.color(group.entry) for group in groups}
        part = Part(table=sweep_table(name, subject, groups), plots=list(_plots(name, title, groups, painter)))
        sections.append(Section(name, title, text, [part]))
    return sections, colors


def _plots(name: str, title: str, groups: list[Group], painter: Painter) -> Iterator[Plot]:
    scored = any(group.figure("final_auc")[0] is not None for group in groups)
    for score, along in _WITH_SCORES if scored else _WITHOUT_SCORES:
        curves = {group.entry: curve for group in groups if (curve := group.curve(score, along))}
        if series := {entry: (getattr(own, along), own.mean, own.spread) for entry, own in curves.items()}:
            heading = f"{_LABELS[score]}, {title[0].lower()}{title[1:]}"
            draw = partial(painter.bands, heading, _LABELS[along], _LABELS[score], series)
            yield Plot(f"{name}-{score}-{along}", draw, f"{heading}, against {_LABELS[along].lower()}")
