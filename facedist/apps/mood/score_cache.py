"""Sentiment scores on disk: a file for each model, to which lines are only ever added."""

import hashlib
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from facedist.files import cache_home, stamp
from facedist.paths import is_file
from facedist.terminal import say

_VERSION = 2  # of the windows, the labels' values and the files


class Score(NamedTuple):
    sentiment: float
    unknown_share: float  # of the tokens, which the model's vocabulary lacks


class ScoreCache:
    """Each line has a checksum, so damage, or two runs that write at once, cost only the time to score again."""

    def __init__(self, model: Path) -> None:
        identity = [(str(path), stamp(path)) for path in sorted(model.resolve().iterdir()) if is_file(path)]
        self._path = cache_home() / "facedist-sentiment" / _digest(ascii((_VERSION, identity))).decode()
        self._scores: dict[bytes, Score] = {}
        self._writable = True
        with suppress(OSError):
            for line in self._path.read_bytes().splitlines():
                record = line.rpartition(b" ")[0]
                if line == _sealed(record) and record:
                    key, sentiment, unknown_share = record.split()
                    self._scores[key] = Score(float(sentiment), float(unknown_share))

    def get(self, text: str) -> Score | None:
        return self._scores.get(_digest(text))

    def add(self, scores: Mapping[str, Score]) -> None:
        new = {_digest(text): score for text, score in scores.items()}
        self._scores |= new
        if not self._writable:
            return
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                # The break comes first, to end a line that a crash left unfinished.
                file.write(b"".join(b"\n" + _sealed(b"%s %r %r" % (key, *score)) for key, score in new.items()))
        except OSError as error:
            self._writable = False
            say(f"Scores are not kept: {error.strerror} in {self._path.parent}. Set XDG_CACHE_HOME to another folder.")


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).hexdigest()[:32].encode()


def _sealed(record: bytes) -> bytes:
    return b"%s %08x" % (record, zlib.crc32(record))
