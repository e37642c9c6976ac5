"""What a classifier's labels mean."""

import re
from collections.abc import Sequence

from facedist.tables import column_name

_MEANINGS = {
    **dict.fromkeys(("very_negative", "strongly_negative"), -2),
    **dict.fromkeys(("negative", "neg", "ネガティブ"), -1),
    **dict.fromkeys(("neutral", "neu", "ニュートラル"), 0),
    **dict.fromkeys(("positive", "pos", "ポジティブ"), 1),
    **dict.fromkeys(("very_positive", "strongly_positive"), 2),
}


def label_values(labels: Sequence[str]) -> list[float] | None:
    """Each label's place from 0, the most negative, to 1. None unless all are on one known scale that has both ends.

    A single label names what a sigmoid measures.
    """
    names = [column_name(label) for label in labels]
    stars = [int(match[1]) for name in names if (match := re.fullmatch(r"(\d\d?)_?stars?", name))]
    if len(set(stars)) == len(names) > 1:
        return [(count - min(stars)) / (max(stars) - min(stars)) for count in stars]
    ranks = [_MEANINGS[name] for name in names if name in _MEANINGS]
    if not ranks or len(ranks) < len(names) or not any(ranks) or (ranks[1:] and min(ranks) * max(ranks) >= 0):
        return None
    return [(rank / max(map(abs, ranks)) + 1) / 2 for rank in ranks]
