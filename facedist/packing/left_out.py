"""The images that a set could not take, and how many of them are too many."""

from facedist.errors import DataError
from facedist.packing.staging import Staging
from facedist.terminal import say

MAX_UNREADABLE_SHARE = 0.01
_SHOWN = 10


class LeftOut:
    def __init__(self, staging: Staging, total: int, way_out: str) -> None:
        self._staging, self._total, self._way_out = staging, total, way_out
        self._unreadable: list[str] = []
        self._faceless: list[str] = []

    def add(self, unreadable: list[str], faceless: list[str]) -> None:
        self._unreadable += unreadable
        self._faceless += faceless
        if len(self._unreadable) > MAX_UNREADABLE_SHARE * self._total:
            problem = f"more than {MAX_UNREADABLE_SHARE:.0%} of the {self._total:,} images cannot be used"
            lines = [f"{problem}. {self._way_out}:", *sorted(self._unreadable)[:_SHOWN]]
        elif len(self._unreadable) + len(self._faceless) == self._total:
            lines = ["no face was found in any image. If they are crops already, leave out --align."]
        else:
            return
        self._staging.give_up()
        raise DataError("\n  ".join(lines))

    def write(self) -> list[str]:
        """Returns the names of the reports."""
        for name, _, lines in self._reports():
            (self._staging.folder / name).write_text("\n".join(sorted(lines)) + "\n", encoding="utf-8")
        return [name for name, _, _ in self._reports()]

    def report(self) -> None:
        for name, kind, lines in self._reports():
            say(f"Left out {len(lines):,} {kind}, listed in {self._staging.out / name}.")

    def _reports(self) -> list[tuple[str, str, list[str]]]:
        unreadable = "unreadable.txt", "unreadable image(s)", self._unreadable
        faceless = "no-face.txt", "image(s) with no face", self._faceless
        return [report for report in (unreadable, faceless) if report[2]]
