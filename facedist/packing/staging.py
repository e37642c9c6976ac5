"""A hidden folder in OUT, where finished parts outlast a kill, and from which a whole set moves into place.

It is inside OUT, not beside it, because OUT may be a mount point.
"""

import fcntl
import hashlib
import json
import shutil
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from facedist import __version__
from facedist.errors import DataError
from facedist.faces.names import is_litter
from facedist.files import flush_to_disk, replace_text
from facedist.paths import exists, matching
from facedist.shards.record import MANIFEST_NAME
from facedist.terminal import say

_NAME = ".partial-facedist"
_MOVING = "moving.json"
_LOCK_WAIT_SECONDS = 3  # the workers of a killed command hold its lock a moment longer


class Result(NamedTuple):
    facts: dict[str, Any]  # JSON
    arrays: dict[str, NDArray[Any]]


class Staging:
    def __init__(self, out: Path) -> None:
        self.out, self.folder, self._given_up = out, out / _NAME, False

    def remember(self, name: str, inputs: Sequence[str | NDArray[Any]], work: Callable[[], Result]) -> Result:
        """The result of `work`, which runs unless an earlier try finished it from the same `inputs`."""
        digest, path = hashlib.sha256(__version__.encode()), self.folder / f"{name}.npz"
        for each in inputs:
            digest.update(each.encode(errors="backslashreplace") if isinstance(each, str) else each.tobytes())
        with suppress(FileNotFoundError, EOFError, ValueError, KeyError, zipfile.BadZipFile):
            facts, _ = result = self.recall(name)
            if facts["inputs"] == digest.hexdigest() and all(exists(self.folder / file) for file in facts["files"]):
                return result
        path.unlink(missing_ok=True)  # before `work` changes the files that it vouches for
        facts, arrays = result = work()
        facts |= {"inputs": digest.hexdigest(), "files": facts.get("files", [])}
        # A half-written one is no zip file.
        np.savez(path, allow_pickle=False, facts=np.frombuffer(json.dumps(facts).encode(), np.uint8), **arrays)
        return result

    def recall(self, name: str) -> Result:
        with (self.folder / f"{name}.npz").open("rb") as file, np.load(file, allow_pickle=False) as stored:
            arrays = dict(stored)
        return Result(json.loads(arrays.pop("facts").tobytes()), arrays)

    def recall_array(self, name: str, array: str) -> NDArray[Any]:
        with np.load(self.folder / f"{name}.npz", allow_pickle=False) as stored:
            return stored[array]

    def give_up(self) -> None:
        """For a failure that only other input can mend, after which the finished parts would be of no use."""
        self._given_up = True

    @property
    def is_worth_keeping(self) -> bool:
        return not self._given_up and bool(matching(self.folder, "*.npz")) and not exists(self.out / MANIFEST_NAME)

    def commit(self, names: Sequence[str]) -> None:
        """Move these files into OUT, and then the manifest."""
        names = [*names, MANIFEST_NAME]
        if taken := next((name for name in names if exists(self.out / name)), None):
            raise DataError(f"{self.out} already holds {taken}. Name a new folder.")
        replace_text(self.folder / _MOVING, json.dumps(names))
        for name in names:
            flush_to_disk(self.folder / name)
            (self.folder / name).rename(self.out / name)
        flush_to_disk(self.out)

    def take_back(self) -> None:
        """Undo a commit that a kill cut short."""
        if exists(moving := self.folder / _MOVING) and not exists(self.out / MANIFEST_NAME):
            for name in (Path(name).name for name in json.loads(moving.read_bytes())):
                if exists(self.out / name) and not exists(self.folder / name):
                    (self.out / name).rename(self.folder / name)
            moving.unlink()


@contextmanager
def staging_in(out: Path, *, may_hold_more: bool = False) -> Iterator[Staging]:
    """`out` is new, or holds only litter and an unfinished try. Even if it `may_hold_more`, nothing is overwritten."""
    staging, created = Staging(out), not exists(out)
    staging.folder.mkdir(parents=True, exist_ok=True)
    if staging.folder.is_symlink():
        raise DataError(f"{staging.folder} is a link. Name a new folder.")
    with (staging.folder / "lock").open("a") as lock:
        _take(lock.fileno(), out)
        try:
            staging.take_back()
            others = (path for path in sorted(out.iterdir()) if not _may_stay(path.name))
            if other := next((path for path in others if not may_hold_more or path.name == MANIFEST_NAME), None):
                raise DataError(f"{out} is not empty: it holds {other.name}. Name a new folder.")
            if staging.is_worth_keeping:
                say(f"Continuing the unfinished work in {out}.")
            yield staging
        finally:
            if staging.is_worth_keeping:
                say(f"The finished parts are kept in {staging.folder}. The same command continues from them.")
            else:
                lock.close()  # NFS cannot remove an open file
                shutil.rmtree(staging.folder, ignore_errors=True)
                if created and not any(out.iterdir()):
                    out.rmdir()


def _may_stay(name: str) -> bool:
    return name.startswith((_NAME, ".DS_Store", "._")) if name.startswith(".") else is_litter(name)


def _take(lock: int, out: Path) -> None:
    deadline = time.monotonic() + _LOCK_WAIT_SECONDS
    while True:
        try:
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise DataError(f"another command is writing {out}. Let it finish, or name a new folder.") from None
            time.sleep(0.05)
        except OSError:  # Lustre may be mounted without locks
            return None
