"""Values that are not finite, ranks that fail, and a disk that fills."""

import os
import re
import shutil

import numpy as np
import pytest
import torch
from support import (
    FACEDIST,
    ONE_THREAD,
    ROOT,
    launcher,
    metrics,
    on_ranks,
    only_message,
    run,
    run_cases,
    saved_tensors,
)

from facedist.checkpoint.store import checkpoint_path, list_checkpoints, load_record, verify
from facedist.cluster.status import run_status
from facedist.errors import ExitStatus

PLACES = ["input", "gradient", "centres", "statistics"]
ENGINES = {
    "adamw, stage 0": ["engine.zero_stage=0"],
    "adamw, stage 1": [],
    "sgd, stage 2": ["engine.zero_stage=2", "optimizer={name: sgd, lr: 0.01}", "head.optimizer={name: sgd}"],
}


@pytest.fixture(scope="module", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def poisoned(request, recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("poisoned")
    cases = {
        f"{place}: {engine}": [place, *recipe, *settings, f"run_dir={folder / 'run'}", "engine.precision=fp32"]
        for place in [*PLACES, None]
        for engine, settings in ENGINES.items()
    }
    on_cpus = request.param == "cpu"
    return run_cases(2 if on_cpus else 1, "poison", cases, folder, env=ONE_THREAD if on_cpus else {})[0], on_cpus


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("place", PLACES)
def test_one_ranks_bad_value_leaves_no_trace_on_any_rank(poisoned, place, engine):
    ranks, exact = poisoned
    for results in ranks:
        ours, without = results[f"{place}: {engine}"], results[f"None: {engine}"]
        assert [figures is None for figures in ours["figures"]] == [True, False, True, False]
        assert all(tensor.isfinite().all() for tensor in ours["tensors"].values())
        if exact:  # a GPU's sums come in any order
            assert ours["figures"] == without["figures"]
            torch.testing.assert_close(ours["tensors"], without["tensors"], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("rate", "message"),
    [("1e12", "was not finite in 10 steps from 3 to 12"), ("1e39", r"cannot save step 2: \S+ is not finite")],
)
def test_a_run_that_diverges_stops_and_keeps_its_sound_checkpoints(shards, tmp_path, rate, message):
    network = ["model.backbone=timm:vit_tiny_patch16_224", "model.args={depth: 1}", "model.input_size=32"]
    command = [*FACEDIST, "train", "tiny", f"data.shards={shards}", f"run_dir={tmp_path}", *network, "log_every=4"]
    run(*command, "max_steps=1")
    result = run(*command, f"optimizer.lr={rate}", "checkpoint={every_steps: 1, keep: 2}", check=False)
    assert re.search(message, only_message(result))
    assert result.returncode == ExitStatus.REFUSED
    assert list_checkpoints(tmp_path)[0] == checkpoint_path(tmp_path, 1)
    for checkpoint in list_checkpoints(tmp_path):
        assert all(np.isfinite(tensor).all() for tensor in saved_tensors(checkpoint).values())
    assert re.search(message, run_status(tmp_path).message)
    if rate == "1e12":
        assert [(row["skipped_steps"], row["loss"] is None) for row in metrics(tmp_path)[1:3]] == [
            (2, False),
            (4, True),
        ]


@pytest.fixture
def small_disk(tmp_path):
    if os.geteuid() or run("mount", "-t", "tmpfs", "-o", "size=100m", "test", tmp_path, check=False).returncode:
        pytest.skip("mounting a small file system needs root")
    yield tmp_path
    run("umount", "--lazy", tmp_path)


def test_a_full_disk_ends_the_run_and_keeps_the_checkpoint_before(recipe, unbroken, small_disk):
    kept = shutil.copytree(checkpoint_path(unbroken, 80), checkpoint_path(small_disk, 80))
    room = (kept / "embedder.safetensors").stat().st_size * 3 // 2
    (small_disk / "filler").write_bytes(bytes(shutil.disk_usage(small_disk).free - room))
    settings = [f"run_dir={small_disk}", "checkpoint={every_steps: 3, keep: 1}"]
    result = run(*FACEDIST, "train", *recipe, *settings, "--nproc", 2, check=False)
    assert "cannot save step 81: No space left on device" in only_message(result)
    assert result.returncode == ExitStatus.REFUSED
    assert list((small_disk / "checkpoints").iterdir()) == [kept]
    verify(kept, [path.name for path in kept.glob("*.safetensors")])
    assert load_record(kept).step == 80


def test_one_ranks_error_ends_the_ranks_that_wait_for_it():
    result = on_ranks(3, "fail", "user", check=False)
    assert (only_message(result), result.returncode) == ("the last rank's own trouble\n", ExitStatus.REFUSED)


def test_one_ranks_bug_is_shown_once_under_deepspeed():
    result = run(*launcher("deepspeed"), ROOT / "tests" / "ranks" / "fail.py", "bug", check=False)
    assert result.returncode == ExitStatus.FAULT
    assert result.stderr.count("Traceback") == 1
    assert result.stderr.count("ZeroDivisionError: the last rank's own trouble") == 1


def test_a_killed_rank_ends_the_job():
    result = on_ranks(2, "fail", "killed", check=False)
    assert result.returncode == ExitStatus.FAULT
    assert "rank 1 was ended by SIGKILL" in only_message(result)


@pytest.mark.parametrize(
    ("how", "message"), [("stuck", "rank 2 is in <module> (fail.py)"), ("frozen", "rank 2 does not answer")]
)
def test_a_rank_that_hangs_ends_the_job_and_is_named(how, message):
    result = on_ranks(3, "fail", how, check=False, fresh=how == "stuck")  # a fork's stack begins with its parent's
    assert result.returncode == ExitStatus.FAULT
    assert only_message(result).startswith(message)
    assert "rank 0, 1 is in all_gather (distributed.py). Nothing has moved for 2 seconds" in result.stderr
