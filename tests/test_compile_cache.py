import os
from types import SimpleNamespace

import pytest
import torch
from support import ONE_THREAD, run_cases

from facedist.config.loader import load_config
from facedist.training.compile_cache import CompileCache
from facedist.training.plan import make_plan


@pytest.mark.slow
def test_a_start_on_another_machine_compiles_no_graph_again(shards, tmp_path):
    model = "model={backbone: 'timm:vit_tiny_patch16_224', args: {depth: 1, embed_dim: 6}, input_size: 16}"
    case = {"case": [f"data.shards={shards}", f"run_dir={tmp_path}/run", model, "max_steps=1", "engine.compile=true"]}
    starts = []
    for machine in ("first", "second"):
        env = ONE_THREAD | {"XDG_CACHE_HOME": str(tmp_path), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / machine)}
        starts.append(run_cases(1, "take_steps", case, tmp_path, env=env)[0][0]["case"])
    assert starts[0]["graphs_compiled"] > starts[1]["graphs_compiled"] == 0
    torch.testing.assert_close(starts[1]["after"], starts[0]["after"], rtol=0, atol=0)


@pytest.fixture
def start(shards, tmp_path, monkeypatch):
    """Starts and saves once, and returns what torch was given to load."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setattr(torch.compiler, "save_cache_artifacts", lambda: (b"graphs", None))
    plan = make_plan(load_config("tiny", [f"data.shards={shards}", f"run_dir={tmp_path}/run"]), 1)

    def start():
        loaded = []
        monkeypatch.setattr(torch.compiler, "load_cache_artifacts", loaded.append)
        CompileCache(plan, SimpleNamespace(rank=0)).save_once()
        return loaded

    return start


def test_a_damaged_cache_is_replaced_and_an_old_one_removed(start, tmp_path):
    assert [start(), start()] == [[], [b"graphs"]]
    (file,) = (tmp_path / "facedist-compiled").iterdir()
    file.write_bytes(file.read_bytes().replace(b"graphs", b"grapes"))
    file.with_name("old").touch()
    os.utime(file.with_name("old"), (0, 0))
    assert [start(), start()] == [[], [b"graphs"]]
    assert list(file.parent.iterdir()) == [file]


def test_a_cache_that_others_can_write_to_is_not_loaded(start, tmp_path):
    start()
    (tmp_path / "facedist-compiled").chmod(0o770)
    assert start() == []


def test_a_cache_that_cannot_be_written_does_not_stop_a_run(start, tmp_path):
    (tmp_path / "facedist-compiled").touch()
    assert [start(), start()] == [[], []]
