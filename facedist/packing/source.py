"""What packing needs from a data set, whatever its format."""

import os
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from facedist.files import stamp
from facedist.packing.attributes import Column
from facedist.shards.manifest import Alignment


class Source(ABC):
    """Images numbered from 0, in the order that is cheapest to read."""

    def __init__(self, format_name: str, identities: list[str], labels: NDArray[np.int64]) -> None:
        self.format_name = format_name
        self.identities = identities  # the name of each class
        self.labels = labels  # each image's class
        self.keys: NDArray[np.int64] | None = None  # each image's unique key in the shards, if not its number
        self.aliases: dict[str, str] = {}
        self.attributes: dict[str, Column] = {}
        self.class_attribute: str | None = None  # with no identities, the attribute whose codes are the labels
        self.landmarks: NDArray[np.float32] | None = None  # [images, 5, 2], NaN where unknown
        self.splits: Column | None = None
        self.alignment: Alignment = "assumed"
        self.unreadable: list[str] = []  # what was found to be so on opening, and has no number

    @abstractmethod
    def reader(self) -> AbstractContextManager[Callable[[int], bytes]]:
        """For one thread, a function from an image's number to its bytes. It raises DataError for an unreadable one."""

    @abstractmethod
    def describe(self, number: int) -> str:
        """How a user would find this image."""

    @abstractmethod
    def stamp(self, numbers: NDArray[np.int64]) -> str:
        """Text that changes if any of these images does, at less cost than reading them."""


def stamp_files(paths: Iterable[str | Path]) -> str:
    return "\n".join(f"{path} {stamp(path)}" for path in paths)


def number_classes(names: Sequence[str], codes: NDArray[np.int64]) -> tuple[list[str], NDArray[np.int64]]:
    """The distinct names in order, numeric if all are numbers, and the class of each of `codes` into `names`."""
    distinct = sorted(set(names))
    if all(name.isdecimal() for name in distinct):
        distinct.sort(key=lambda name: (len(name.lstrip("0")), name.lstrip("0")))
    places = {name: place for place, name in enumerate(distinct)}
    return distinct, np.array([places[name] for name in names], np.int64)[codes]


class Names:
    """Millions of file names. As Python strings they would be copied into every worker that touched them."""

    def __init__(self) -> None:
        self._text, self._ends = bytearray(), array("q", [0])

    def append(self, name: str) -> None:
        self._text += os.fsencode(name)
        self._ends.append(len(self._text))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, number: int) -> str:
        return os.fsdecode(bytes(self._text[self._ends[number] : self._ends[number + 1]]))

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))
