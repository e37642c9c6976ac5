"""A report's section for each set of expressions: the scores, and each model's confusion matrix."""

from collections.abc import Iterator
from functools import partial

from facedist.report.entries import Entry, numbered
from facedist.report.figures import COLORS, Painter
from facedist.report.sections import Part, Plot, Section, file_names
from facedist.report.tables import expression_table
from facedist.results import ExpressionResult
from facedist.terminal import printable


def expression_sections(entries: list[Entry], painter: Painter) -> Iterator[Section]:
    groups: dict[tuple[str, str, str], dict[Entry, ExpressionResult]] = {}
    for entry in entries:
        for result in entry.expressions:
            groups.setdefault((result.benchmark, result.protocol, result.benchmark_digest), {})[entry] = result
    titles = numbered([printable(benchmark) for benchmark, _, _ in groups])
    for name, title, found in zip(file_names(titles), titles, groups.values(), strict=True):
        group = dict(sorted(found.items(), key=lambda item: item[1].accuracy, reverse=True))
        shown, first = list(group)[: len(COLORS)], next(iter(group.values()))
        plots = [
            Plot(
                f"{name}-confusion-{file_name}",
                partial(painter.confusion, title, entry, group[entry]),
                f"Confusion matrix of {entry.name} on {title}",
                "Counts of images. A cell's shade is its share of the row.",
            )
            for entry, file_name in zip(shown, file_names([entry.name for entry in shown]), strict=True)
        ]
        text = f"Protocol: {printable(first.protocol)}. {first.num_images:,} images."
        part = Part(table=expression_table(f"{name}-expressions", group), plots=plots)
        yield Section(f"expressions-{name}", f"Expressions on {title}", text, [part])
