"""The attributes that a run learns or puts into captions, with one numbering of their values over all its sets."""

import hashlib
import json
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from facedist.config.supervision import Attributes, Text
from facedist.data.subset import Subset
from facedist.errors import ConfigError, suggest
from facedist.shards.manifest import Value
from facedist.shards.record import UNLABELLED
from facedist.terminal import printable

NONE = "none"  # the value of a combined attribute where every one of its parts is no
_MAX_CATEGORIES, _MAX_NUMBERS = 1000, 12  # more numbers than that are a quantity, and not codes for categories

Codes = NDArray[np.int32]


def kind_of(values: Sequence[Value]) -> str:
    first = next(iter(values), "")
    return "yes or no" if isinstance(first, bool) else "words" if isinstance(first, str) else "numbers"


class AttributeTable:
    """Its columns are those of `values`: the tasks by name, then whatever else the captions need.

    The sets' own tables stay mapped, and only the rows that are asked for are translated.
    """

    def __init__(self, subsets: Sequence[Subset], settings: Attributes, text: Text) -> None:
        self._subsets, self._bins, self.combined = subsets, settings.bins, settings.combine
        self.stored, self.notes = _stored_values(subsets), list[str]()
        if not self.stored:
            raise ConfigError(
                f"{'attributes.tasks' if settings.tasks else 'text.share'} needs attributes, and data.shards has "
                "none. Pack the images with `--attributes FILE`."
            )
        for name in self._bins:
            self._stored(name, "attributes.bins")
        named = settings.tasks if isinstance(settings.tasks, dict) else dict.fromkeys(self._learnable(), 1.0)
        self.tasks = dict(sorted(named.items()))
        self.described = (text.attributes or list(self.tasks) or self._learnable()) if text.share else []
        self.values = {name: self._values_of(name, "attributes.tasks") for name in self.tasks}
        self.values |= {name: self._values_of(name, "text.attributes") for name in self.described}
        self._check_choice()
        self._tables = [subset.shards.attribute_codes() for subset in subsets]
        self._lookups = [self._lookups_for(subset) for subset in subsets]
        self.counts = dict(zip(self.values, self._count(), strict=True))  # of labelled images
        asked = {*(named if settings.tasks != "all" else ()), *(text.attributes or ())}
        for name in [name for name, count in self.counts.items() if not count]:
            self._leave_out(name, asked)
        self.rarest = min(self.tasks or self.described, key=self.counts.__getitem__)
        manifests = [
            subset.shards.manifest.model_dump(include={"attributes", "attributes_sha256"}) for subset in subsets
        ]
        self.fingerprint = hashlib.sha256(json.dumps(manifests).encode()).hexdigest()

    def codes(self, number: int, samples: NDArray[np.int64]) -> Codes:
        """[samples, columns] of set `number`: places in `values`, or UNLABELLED."""
        stored, lookups = np.ascontiguousarray(self._tables[number][samples].T), self._lookups[number]

        def read(name: str) -> Codes:
            if name not in lookups:
                return np.full(len(samples), UNLABELLED, np.int32)
            column, lookup = lookups[name]
            return lookup.take(stored[column], mode="wrap")

        columns = [
            _combine(np.stack([read(part) for part in self.combined[name]])) if name in self.combined else read(name)
            for name in self.values
        ]
        return np.stack(columns).T

    def labelled(self, number: int) -> NDArray[np.uint32]:
        """The samples of set `number` that have the rarest attribute."""
        column = list(self.values).index(self.rarest)
        return np.concatenate([part[codes[:, column] >= 0].astype(np.uint32) for part, codes in self._scan(number)])

    def _check_choice(self) -> None:
        for name in self.tasks:
            if problem := _unlearnable(name, self.values[name]):
                raise ConfigError(printable(f"attributes.tasks: {problem}"))
        for key, names in {"combine": list(self.combined), "bins": list(self._bins)}.items():
            if idle := next((name for name in names if name not in self.values), None):
                way_out = f"Add it to attributes.tasks, or set attributes.{key} without it."
                raise ConfigError(printable(f"attributes.{key}.{idle} has no effect. {way_out}"))

    def _scan(self, number: int) -> Iterator[tuple[NDArray[np.int64], Codes]]:
        return ((samples, self.codes(number, samples)) for samples in self._subsets[number].scan())

    def _count(self) -> list[int]:
        counts = [(codes >= 0).sum(0) for number in range(len(self._subsets)) for _, codes in self._scan(number)]
        return np.sum(counts, 0).tolist()

    def _leave_out(self, name: str, asked: set[str]) -> None:
        problem = printable(f"no image of this run has a label for {name}.")
        if name in asked or [name] in (list(self.tasks), self.described):
            raise ConfigError(f"{problem} Leave that attribute out.")
        self.notes.append(f"Left out: {problem}")
        self.described = [other for other in self.described if other != name]
        self.tasks.pop(name, None)
        del self.values[name], self.counts[name]

    def _learnable(self) -> list[str]:
        """What `all` stands for. A combination takes the place of its parts."""
        parts = {part for members in self.combined.values() for part in members}
        names = [name for name in [*self.stored, *sorted(self.combined)] if name not in parts]
        problems = {
            name: self._clash(name) or _unlearnable(name, self._values_of(name, "attributes.tasks")) for name in names
        }
        self.notes += [printable(f"Left out: {problem}") for problem in problems.values() if problem]
        if all(problems.values()):
            raise ConfigError("data.shards has no attribute that can be learnt. " + " ".join(self.notes))
        return [name for name in names if not problems[name]]

    def _values_of(self, name: str, key: str) -> list[Value]:
        if name in self.combined:
            key = f"attributes.combine.{name}"
            if name in self.stored:
                raise ConfigError(f"{key}: data.shards has an attribute of that name already. Choose another.")
            for part in self.combined[name]:
                if kind_of(self._stored(part, key)) != "yes or no" or part in self._bins:
                    raise ConfigError(f"{key}: only attributes of yes or no can be combined, and {part} is none.")
            return [*self.combined[name], NONE]
        values = self._stored(name, key)
        if not (edges := self._bins.get(name)):
            return values
        if kind_of(values) != "numbers":
            raise ConfigError(f"attributes.bins.{name}: only numbers can be divided, and it holds {kind_of(values)}.")
        between = [f"{low:g} to {high:g}" for low, high in pairwise(edges)]
        return [f"under {edges[0]:g}", *between, f"{edges[-1]:g} or more"]

    def _stored(self, name: str, key: str) -> list[Value]:
        if name not in self.stored:
            hint = suggest(name.lower(), [*self.stored, *self.combined]) or f" It has {', '.join(self.stored)}."
            raise ConfigError(printable(f"{key}: data.shards has no attribute {name}.{hint}"))
        if problem := self._clash(name):
            raise ConfigError(printable(f"{key}: {problem}"))
        return self.stored[name]

    def _clash(self, name: str) -> str | None:
        if len(kinds := {kind_of([value]) for value in self.stored.get(name, ())}) < 2:
            return None
        return f"{name} holds {min(kinds)} in one set and {max(kinds)} in another. Pack one with another name for it."

    def _lookups_for(self, subset: Subset) -> dict[str, tuple[int, Codes]]:
        """For each of the set's attributes, its column and what its codes become. UNLABELLED finds the last."""
        lookups = {}
        for column, attribute in enumerate(subset.shards.manifest.attributes):
            if (edges := self._bins.get(attribute.name)) and kind_of(attribute.values) == "numbers":
                places = [bisect_right(edges, float(value)) for value in attribute.values]
            else:
                order = {value: place for place, value in enumerate(self.stored[attribute.name])}
                places = [order[value] for value in attribute.values]
            lookups[attribute.name] = column, np.array([*places, UNLABELLED], np.int32)
        return lookups


def _stored_values(subsets: Sequence[Subset]) -> dict[str, list[Value]]:
    """Each attribute's values in the first set's order, then those that later sets add. No comes before yes."""
    found: dict[str, dict[tuple[str, Value], None]] = {}
    for subset in subsets:
        for attribute in subset.shards.manifest.attributes:
            kind = kind_of(attribute.values)  # part of the key, because True equals 1
            values = [False, True] if kind == "yes or no" else attribute.values
            found.setdefault(attribute.name, {}).update({(kind, value): None for value in values})
    return {name: [value for _, value in values] for name, values in found.items()}


def _unlearnable(name: str, values: list[Value]) -> str | None:
    if kind_of(values) == "numbers" and len(values) > _MAX_NUMBERS:
        return f"{name} has {len(values):,} different numbers. Divide them into ranges with attributes.bins.{name}."
    if not 2 <= len(values) <= _MAX_CATEGORIES:
        return f"{name} has {len(values):,} value(s), and a head learns from 2 to {_MAX_CATEGORIES:,}."
    return None


def _combine(parts: Codes) -> Codes:
    """From [parts, samples]: the one that is yes, or NONE if all are no. Anything else is no label."""
    yes = parts == 1
    otherwise = np.where((parts == 0).all(0), len(parts), UNLABELLED)
    return np.where(yes.sum(0) == 1, yes.argmax(0), otherwise).astype(np.int32)
