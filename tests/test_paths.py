"""A disk that fails is never taken for one on which a file is absent."""

import errno
import os
import re
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
from support import ROOT, V1_RUN

from facedist.checkpoint.store import list_checkpoints, verify
from facedist.errors import ExitStatus, exit_status
from facedist.paths import exists, is_dir, is_file
from facedist.training.history import count_rows, read_rows
from facedist.training.lease import last_start


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("checkpoints", list_checkpoints),
        ("metrics.jsonl", read_rows),
        ("SHA256SUMS", lambda run_dir: verify(list_checkpoints(run_dir)[-1], ["embedder.safetensors"])),
    ],
)
def test_a_file_server_that_is_away_neither_empties_a_run_nor_damages_it(tmp_path, monkeypatch, name, read):
    run_dir, stat = shutil.copytree(V1_RUN, tmp_path / "run"), os.stat

    def failing(path, **options):
        if Path(path).name == name:
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE), path)
        return stat(path, **options)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Stale") as caught:
        patch.setattr(os, "stat", failing)
        read(run_dir)
    assert exit_status(caught.value) == ExitStatus.FAULT  # which Slurm requeues


@pytest.mark.parametrize("read", [last_start, list_checkpoints, count_rows])
def test_a_folder_that_cannot_be_listed_is_not_empty(tmp_path, monkeypatch, read):
    for name in ("starts", "checkpoints"):
        (tmp_path / name).mkdir()
    (tmp_path / "metrics.jsonl").touch()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Stale"):
        patch.setattr(os, "scandir", Mock(side_effect=OSError(errno.ESTALE, os.strerror(errno.ESTALE))))
        read(tmp_path)


def test_what_cannot_be_a_file_is_absent(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    found = {
        name: [check(tmp_path / name) for check in (exists, is_file, is_dir)]
        for name in (".", "file", "none", "file/below", "loop", "a\0", "long" * 99)
    }
    assert (found.pop("."), found.pop("file")) == ([True, False, True], [True, True, False])
    assert not any(map(any, found.values()))


def test_the_source_never_asks_pathlib():
    """`entry` and `each` come from os.scandir, which does raise."""
    asks = re.compile(r"(?<!entry)(?<!each)\.(exists|is_dir|is_file)\(\)")
    assert [path for path in (ROOT / "facedist").rglob("*.py") if asks.search(path.read_text())] == []


@pytest.mark.parametrize("package", ["checkpoint", "cluster", "packing", "shards", "training"])
def test_what_keeps_a_users_work_never_globs(package):
    globs = re.compile(r"(?<!glob)\.glob\(")
    assert [path for path in (ROOT / "facedist" / package).glob("*.py") if globs.search(path.read_text())] == []
