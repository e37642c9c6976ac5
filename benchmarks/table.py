"""The table, as Markdown. Rows appear as they are measured."""

import statistics
from collections.abc import Callable, Sequence

_WIDTHS = {"Work": 52, "Against": 32, "Theirs": 13, "facedist": 13, "Ratio": 20, "Notes": 0}


def print_heading() -> None:
    print_row(*_WIDTHS)
    print_row(*("-" * max(3, width) for width in _WIDTHS.values()))


def print_row(work: str, against: str = "", theirs: str = "", ours: str = "", ratio: str = "", notes: str = "") -> None:
    cells = zip((work, against, theirs, ours, ratio, notes), _WIDTHS.values(), strict=True)
    print("|", " | ".join(cell.ljust(width) for cell, width in cells), "|", flush=True)


def duration(seconds: float) -> str:
    return f"{1000 * seconds:,.{0 if seconds >= 0.1 else 1}f} ms"


def rate(images: int) -> Callable[[float], str]:
    return lambda seconds: f"{images / seconds:,.0f} img/s"


def print_ratio(
    work: str,
    against: str,
    theirs: Sequence[float],
    ours: Sequence[float],
    notes: str = "",
    show: Callable[[float], str] = duration,
) -> None:
    """From each round's seconds: the medians, their ratio, and the range of the rounds' ratios."""
    ratios = [one / other for one, other in zip(theirs, ours, strict=True)]
    their_median, our_median = statistics.median(theirs), statistics.median(ours)
    ratio = f"{their_median / our_median:.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
    print_row(work, against, show(their_median), show(our_median), ratio, notes)
