"""Embeddings on disk, a chunk to a file, each named by all that it depends on."""

import hashlib
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from facedist.files import cache_home, replacing
from facedist.terminal import say

_VERSION = 1  # of the crops and the files
_MODELS_KEPT = 8


class EmbeddingCache:
    """A missing, stale, damaged or unwritable file costs only the time to embed its images.

    `fingerprint` stands for the crops of some images. Nothing is ever removed from a `root` that the user chose.
    """

    def __init__(self, root: Path | None, digest: str, flip: bool, fingerprint: Callable[[range], bytes]) -> None:
        name = hashlib.sha256(f"{_VERSION} {digest} {flip}".encode()).hexdigest()[:32]
        self.folder = (root or cache_home() / "facedist-embeddings") / name
        self._fingerprint, self._writable = fingerprint, True
        self._paths: dict[range, Path] = {}  # as before the images were read, so one that changes since is stale
        with suppress(OSError):
            self._make_folder()
            self.folder.touch()
            by_use = [] if root else sorted(self.folder.parent.iterdir(), key=lambda path: path.stat().st_mtime)
            for old in by_use[:-_MODELS_KEPT]:
                shutil.rmtree(old)

    def has(self, images: range) -> bool:
        return os.access(self._path(images), os.R_OK)

    def read(self, images: range) -> NDArray[np.float32] | None:
        with suppress(OSError):
            stored = bytearray(self._path(images).read_bytes())
            if stored[:32] == self._checksum(images, memoryview(stored)[32:]):
                return np.frombuffer(stored, np.float32, offset=32).reshape(len(images), -1)
        return None

    def write(self, images: range, embeddings: NDArray[np.float32]) -> None:
        if not self._writable:
            return
        content = embeddings.tobytes()
        try:
            self._make_folder()
            with replacing(self._path(images)) as file:
                file.write(self._checksum(images, content) + content)
        except OSError as error:
            self._writable = False
            say(f"Embeddings are not kept: {error.strerror} in {self.folder}. Name another folder with --cache.")

    def _make_folder(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # embeddings identify people

    def _path(self, images: range) -> Path:
        if images not in self._paths:
            self._paths[images] = self.folder / hashlib.sha256(self._fingerprint(images)).hexdigest()
        return self._paths[images]

    def _checksum(self, images: range, content: bytes | memoryview) -> bytes:
        checksum = hashlib.sha256(f"{self.folder.name}/{self._path(images).name}".encode())
        checksum.update(content)
        return checksum.digest()
