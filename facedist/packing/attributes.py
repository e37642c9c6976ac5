"""A table's column of text, as an attribute's values."""

import math
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from facedist.errors import DataError
from facedist.shards.manifest import Value
from facedist.shards.record import UNLABELLED
from facedist.tables import is_missing

MAX_VALUES = 30_000
_STRAY_SHARE = 0.2  # fewer words than this among numbers are slips, and not categories
_SWITCHES = {"true": 1, "yes": 1, "y": 1, "false": 0, "no": 0, "n": 0}
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_NUMBER = re.compile(r"[+-]?(\d{1,15}([.,]\d*)?|[.,]\d+)(e[+-]?\d{1,2})?")


class Column(NamedTuple):
    values: list[Value]
    codes: NDArray[np.signedinteger[Any]]  # for each image or row, into `values`, or UNLABELLED

    @classmethod
    def of(cls, values: Sequence[Value | None], codes: NDArray[Any]) -> "Column":
        """From `values` that may repeat, be in any order or be None, and `codes` into them."""
        distinct = sorted({value for value in values if value is not None})
        places = {value: place for place, value in enumerate(distinct)}
        recoded = [UNLABELLED if value is None else places[value] for value in values]
        return cls(distinct, np.array([*recoded, UNLABELLED], np.int8 if len(distinct) < 128 else np.int16)[codes])


class Texts:
    """A column as it is read: each distinct text once, and a code for each row."""

    def __init__(self, typecode: str = "q") -> None:
        self.places: defaultdict[str, int] = defaultdict(count().__next__)
        self._codes = array(typecode)

    def extend(self, cells: Iterable[str]) -> None:
        self._codes.extend(map(self.places.__getitem__, cells))

    @property
    def codes(self) -> NDArray[Any]:
        return np.asarray(self._codes)

    def attribute(self, where: str, *, zero_is_unknown: bool = False) -> Column:
        """Yes and no in any common spelling, numbers, or else categories in lower case."""
        texts = [" ".join(normalize("NFKC", text).casefold().replace("\u2212", "-").split()) for text in self.places]
        known = [text for text in texts if not is_missing(text)]
        if words := {text for text in known if text not in _SWITCHES and not _NUMBER.fullmatch(text)}:
            rows = np.bincount(self.codes)
            labelled = rows[[not is_missing(text) for text in texts]].sum()
            if rows[[text in words for text in texts]].sum() < _STRAY_SHARE * labelled:
                raise DataError(
                    f"{where} is mostly numbers or yes and no, but has {min(words)[:50]!r}. Mend or empty it."
                )
            return Column.of([None if is_missing(text) else text for text in texts], self.codes)
        if (commas := [text for text in known if "," in text]) and all(map(_THOUSANDS.fullmatch, commas)):
            raise DataError(f"{where}: the comma in {commas[0]} may mark thousands or decimals. Write it without.")
        numbers = {text: _SWITCHES[text] if text in _SWITCHES else float(text.replace(",", ".")) for text in known}
        found = set(numbers.values())
        if zero_is_unknown and found <= {-1, 0, 1}:
            return self._binary([numbers.get(text) or None for text in texts])
        if found <= {0, 1} or found <= {-1, 1}:
            return self._binary([numbers.get(text) for text in texts])
        if found <= {-1, 0, 1}:
            raise DataError(
                f"{where} has both 0 and -1, and either could mean no or unknown. Write 1 for yes, 0 for no, and "
                "nothing for unknown. If this is MAAD-Face, name the file MAAD_Face.csv."
            )
        kind = int if all(number == math.floor(number) for number in found) else float
        return Column.of([kind(numbers[text]) if text in numbers else None for text in texts], self.codes)

    def _binary(self, numbers: list[float | None]) -> Column:
        return Column.of([*(None if number is None else number > 0 for number in numbers), False, True], self.codes)
