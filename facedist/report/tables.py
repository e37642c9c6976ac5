"""The report's tables, for the page and as CSV."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from statistics import fmean
from typing import Any

from facedist.report.entries import Entry, Scored
from facedist.results import ExpressionResult, Result
from facedist.terminal import printable

NOT_MEASURABLE = "not measurable"
# Where a spreadsheet would see a formula begin. In many countries it also starts a cell after a semicolon.
_FORMULA = re.compile(r'(^|;)(?=[\s"]*[-+=@])')


@dataclass
class Column:
    """`values` are in the unit of the `title`. None is a figure that a model does not have."""

    title: str
    values: list[Any]
    style: str = ""  # a format for its numbers; text has none
    best: Callable[[list[float]], float] | None = None
    group: str = ""
    unranked: frozenset[int] = frozenset()  # rows that cannot be the best

    def shown(self, row: int) -> str:
        value = self.values[row]
        return "\N{EN DASH}" if value is None else value if isinstance(value, str) else format(value, self.style)

    def wins(self, row: int) -> bool:
        return row not in self.unranked and self.shown(row) == self._best_shown

    @cached_property
    def _best_shown(self) -> str | None:
        ranked = [value for row, value in enumerate(self.values) if row not in self.unranked]
        numbers = [value for value in ranked if isinstance(value, int | float)]
        return format(self.best(numbers), self.style) if self.best and len(set(numbers)) > 1 else None


class Table:
    def __init__(
        self, name: str, caption: str, entries: list[Entry], columns: list[Column], subject: str = "Model"
    ) -> None:
        self.name, self.caption, self.entries, self.subject = name, caption, entries, subject
        self.columns = [column for column in columns if any(value is not None for value in column.values)]
        self.groups = [(name, len(list(run))) for name, run in groupby(column.group for column in self.columns)]

    def cells(self, row: int) -> Iterator[tuple[Column, int]]:
        """Each with the number of columns that it spans: neighbours that are not measurable share one."""
        for merged, run in groupby(self.columns, lambda column: column.values[row] is NOT_MEASURABLE):
            columns = list(run)
            yield from [(columns[0], len(columns))] if merged else [(column, 1) for column in columns]

    def as_csv(self) -> bytes:
        """With every digit. Excel needs the byte order mark to read UTF-8."""
        rows: list[Any] = [[self.subject, *(f"{column.group} {column.title}".lstrip() for column in self.columns)]]
        rows += zip((entry.name for entry in self.entries), *(column.values for column in self.columns), strict=True)
        text = io.StringIO()
        csv.writer(text).writerows(
            [_FORMULA.sub(r"\1'", cell) if isinstance(cell, str) else cell for cell in row] for row in rows
        )
        return text.getvalue().encode("utf-8-sig")


def summary_table(entries: list[Entry], groups: dict[str, dict[Entry, Scored]]) -> Table:
    """For each benchmark, by its title: the figures that papers quote."""
    entries = [entry for entry in entries if entry.scores]
    columns = []
    for title, group in groups.items():
        found = _score_columns([group[entry].result if entry in group else None for entry in entries])
        by_folds = any(scored.result.accuracy is not None for scored in group.values())
        for column in found:
            if column.title in (("Accuracy (%)", "AUC") if by_folds else ("AUC", "1e-3", "1e-4", "1e-5")):
                heading = f"TAR (%) at {column.title}" if column.group else column.title
                columns.append(Column(heading, column.values, column.style, column.best, title))
    caption = "Each model's last result on each benchmark. The best of a column is in bold."
    return Table("summary", caption, entries, [*columns, *_size_columns(entries)])


def results_table(name: str, group: dict[Entry, Scored]) -> Table:
    steps = Column("Step", [scored.step for scored in group.values()], ",")
    caption = "Final results, best first."
    if any(step is not None for step in steps.values):
        caption += " A run's are from its last evaluation, at the step shown, and so are its curves."
    columns = [steps, *_score_columns([scored.result for scored in group.values()])]
    if any(NOT_MEASURABLE in column.values for column in columns):
        caption += " A FAR is not measurable if there are too few impostor pairs for it."
    return Table(name, caption, list(group), columns)


def expression_table(name: str, group: dict[Entry, ExpressionResult]) -> Table:
    results = list(group.values())
    columns = [
        Column("Accuracy (%)", [100 * result.accuracy for result in results], ".2f", max),
        Column("Mean recall (%)", [100 * result.balanced_accuracy for result in results], ".2f", max),
    ]
    for label in dict.fromkeys(label for result in results for label in result.labels):
        recalls = _scaled([result.recall.get(label) for result in results], 100)
        columns.append(Column(printable(label), recalls, ".1f", max, "Recall (%)"))
    return Table(name, "Best first.", list(group), [*columns, *_sizes(results)])


def ranking_table(name: str, group: dict[Entry, Scored]) -> Table | None:
    def merit(entry: Entry) -> list[float]:
        return [max(group[entry].trained(score), default=0) for score in ("f1", "auc")]

    if not (entries := sorted((entry for entry in group if group[entry].trained("auc")), key=merit, reverse=True)):
        return None
    columns = [Column("Evaluations", [len(group[entry].trained("auc")) for entry in entries], ",")]
    for score in ("f1", "auc"):
        series = [group[entry].trained(score) for entry in entries]
        for title, reduce in (("Best", max), ("Mean", fmean)):
            columns.append(Column(title, [reduce(own) if own else None for own in series], ".4f", max, score.upper()))
    caption = (
        "Ranking by the best F1, then AUC, over each run's evaluations after step 0. "
        "The best of many is chosen on these pairs, so it flatters a run."
    )
    return Table(name, caption, entries, [*columns, *_cost_columns(entries), *_size_columns(entries)])


def runs_table(entries: list[Entry]) -> Table:
    runs = [entry.run for entry in entries if entry.run]
    configs, starts = [run.config for run in runs], [run.start for run in runs]
    columns = [
        Column("Backbone", [config and printable(config.model.backbone) for config in configs]),
        Column("Margin", [config and config.margin for config in configs]),
        Column("Batch", [config and config.global_batch_size for config in configs], ","),
        Column("Ranks", [(start and start.ranks) or None for start in starts], ","),
        Column("Done", [run.step for run in runs], ",", group="Steps"),
        Column("Planned", [(start and start.total_steps) or None for start in starts], ",", group="Steps"),
        Column("Skipped", [run.skipped_steps for run in runs], ",", group="Steps"),
        *_cost_columns(entries),
    ]
    caption = "Time is at a run's median speed, without evaluations and checkpoints. Memory is the largest rank's."
    return Table("runs", caption, entries, columns)


def _scaled(values: list[Any], factor: float) -> list[Any]:
    return [value * factor if isinstance(value, int | float) else value for value in values]


def _score_columns(results: list[Result | None]) -> list[Column]:
    def of(score: str) -> list[float | None]:
        return [getattr(result, score, None) for result in results]

    columns = [
        Column("Accuracy (%)", _scaled(of("accuracy"), 100), ".2f", max),
        Column("\N{PLUS-MINUS SIGN} SD", _scaled(of("accuracy_std"), 100), ".2f"),
        *(Column(title, of(title.lower()), ".4f", max) for title in ("Precision", "Recall", "F1", "AUC")),
        Column("EER (%)", _scaled(of("eer"), 100), ".2f", min),
    ]
    rates = [result.tar_at_far if result else {} for result in results]
    for far in sorted({far for own in rates for far in own}):
        values = [NOT_MEASURABLE if far in own and own[far] is None else own.get(far) for own in rates]
        columns.append(Column(printable(far), _scaled(values, 100), ".2f", max, "TAR (%) at FAR"))
    return columns


def _cost_columns(entries: list[Entry]) -> list[Column]:
    runs = [entry.run for entry in entries if entry.run]
    seconds = [run.seconds_per_epoch for run in runs]
    least = min(filter(None, seconds), default=0)
    unit, length = ("h", 3600) if least >= 3600 else ("min", 60) if least >= 60 else ("s", 1)
    return [
        Column(f"Time per epoch ({unit})", _scaled(seconds, 1 / length), ",.2f", min),
        Column("Peak memory (GiB)", [run.peak_memory_gib for run in runs], ".2f", min),
    ]


def _size_columns(entries: list[Entry]) -> list[Column]:
    return _sizes([entry.last for entry in entries])


def _sizes(results: Sequence[Result | ExpressionResult | None]) -> list[Column]:
    return [
        Column("Parameters (M)", _scaled([result and result.parameters for result in results], 1e-6), ",.2f"),
        Column("GFLOPs", [result and result.gflops for result in results], ",.3f"),
    ]
