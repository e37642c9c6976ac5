"""Real ranks on every kind of source, on a mixture, and on damaged shards."""

import gzip
import math
import re
import shutil

import numpy as np
import pytest
import servers
from sets import write_cacd, write_fer_csv, write_foreign, write_vggface2
from support import (
    FACEDIST,
    ONE_THREAD,
    assert_same_run,
    damage_image,
    metrics,
    mixture,
    need,
    on_ranks,
    only_message,
    run,
    run_cases,
)

from facedist.checkpoint.store import find_checkpoint, list_checkpoints
from facedist.config.loader import load_config
from facedist.errors import ConfigError, DataError
from facedist.packing.index import index
from facedist.packing.pack import pack
from facedist.shards.reader import ShardSet
from facedist.training.plan import make_plan

SMALL = ["tiny", "global_batch_size=12", "log_every=1", "model.input_size=32"]


def test_every_source_packs_and_trains(samples, fer2013, yunet, tmp_path):
    landmarks = (samples / "unaligned-landmarks.csv").read_text().splitlines()
    rows = [f"identity,{landmarks[0]}", *(f"{line.partition('/')[0]},{line}" for line in landmarks[1:])]
    (tmp_path / "list.csv").write_text("\n".join(rows))
    tars = write_foreign(tmp_path / "tars")
    (tmp_path / "x.tar.gz").write_bytes(gzip.compress((tmp_path / "tars" / "foreign-0002.tar").read_bytes()))
    commands = {
        "vggface2": (3, "pack", samples / "vggface2", "--align", "--detector", yunet, "--min-size", 201),
        "vggface2-hq": (3, "pack", write_vggface2(tmp_path / "vgg"), "--align", "--image-size", 224),
        "cacd": (3, "pack", write_cacd(tmp_path / "cacd")),
        "fer-folders": (7, "pack", fer2013),
        "fer-csv": (7, "pack", write_fer_csv(tmp_path / "fer2013.csv")),
        "list": (33, "pack", tmp_path / "list.csv", "--align", "--images", samples / "unaligned"),
        "compressed": (12, "pack", tmp_path / "x.tar.gz"),
        "indexed": (17, "index", tars),  # shards of 7, 50 and 113
    }
    for name, (_, *command) in commands.items():
        run(*FACEDIST, *command, tmp_path / "sets" / name)
    cases = {
        name: [*SMALL, "max_steps=16", f"data.shards={tmp_path}/sets/{name}", f"run_dir={tmp_path}/runs/{name}"]
        for name in commands
    }
    _, said = run_cases(3, "train_cases", cases, tmp_path)
    for name, (classes, *_) in commands.items():
        rows = metrics(tmp_path / "runs" / name)
        assert [math.isfinite(row["loss"]) and not row["damaged_samples"] for row in rows] == [True] * 16
        assert find_checkpoint(tmp_path / "runs" / name)[1].num_classes == classes
    assert re.findall(r"([\w-]+) was packed without --align", said) == ["cacd"]


def test_a_read_only_mount_can_be_indexed_mixed_and_trained_from(shards, tmp_path):
    need(run("unshare", "--mount", "true", check=False).returncode == 0, "cannot make a mount namespace")
    tars = write_foreign(tmp_path / "mount")
    shutil.copytree(shards, tmp_path / "mount" / "packed")
    mount = 'mount --bind -o ro "$0" "$0" && ! touch "$0/x" 2>/dev/null && exec "$@"'
    read_only = ["unshare", "--mount", "sh", "-c", mount, tmp_path / "mount", *FACEDIST]
    run(*read_only, "index", tars, tmp_path / "indexed")
    sets = f"data.shards=[{tmp_path}/indexed, {tmp_path}/mount/packed]"
    assert (
        "375 images of 58 identities"
        in run(*read_only, "train", *SMALL, sets, "max_steps=2", f"run_dir={tmp_path}/run").stderr
    )
    sheet = tmp_path / "mount" / "sheet.jpg"
    refused = run(*read_only, "info", tmp_path / "indexed", "--contact-sheet", sheet, check=False)
    assert f"error: {sheet}: Read-only file system" in refused.stderr


def test_a_mixture_with_damage_resumes_to_the_same_bits_and_refuses_other_samples(shards, tmp_path):
    index([write_foreign(tmp_path / "tars")], tmp_path / "indexed")
    for sample in range(0, 205, 20):
        damage_image(ShardSet(shutil.copytree(shards, tmp_path / "own") if not sample else tmp_path / "own"), sample)
    (tmp_path / "gone.txt").write_text("synthetic_0003\n6\n")
    settings = [
        *SMALL,
        f"data.shards=[{tmp_path}/own, {tmp_path}/indexed]",
        *("data.weights=[3, 1]", "data.max_images=150", f"data.exclude={tmp_path}/gone.txt"),
        *("max_steps=24", "log_every=4", "checkpoint.every_steps=10", "data.workers=1"),
    ]
    said = run(*FACEDIST, "train", *settings, f"run_dir={tmp_path}/whole", "--nproc", 2, env=ONE_THREAD).stderr
    named = re.findall(r"Step \d+: .*shard-\d+\.tar: sample (\d+) .* is damaged, and is replaced", said)
    data = make_plan(load_config(settings[0], [*settings[1:], f"run_dir={tmp_path}/none"]), 2).data
    draw = data.draw(np.arange(24 * 12), 0)
    met = [sample for own, sample in zip(*draw, strict=True) if own == 0 and sample % 20 == 0]
    assert sorted(map(int, named)) == sorted(set(met))
    assert sum(row["damaged_samples"] for row in metrics(tmp_path / "whole")) == len(met) > len(named) > 3

    for checkpoint in list_checkpoints(shutil.copytree(tmp_path / "whole", tmp_path / "resumed"))[1:]:
        shutil.rmtree(checkpoint)
    result = run(*FACEDIST, "train", *settings, f"run_dir={tmp_path}/resumed", "--nproc", 2, env=ONE_THREAD)
    assert "Resuming from step 10" in result.stderr
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")

    (tmp_path / "more.txt").write_text("synthetic_0003\n6\n9\n")
    for change in (
        "data.weights=[1, 1]",
        "data.max_images=151",
        "data.subset_seed=1",
        f"data.exclude={tmp_path}/more.txt",
    ):
        with pytest.raises((ConfigError, DataError), match=change.partition("=")[0]):
            make_plan(load_config(settings[0], [*settings[1:], change, f"run_dir={tmp_path}/whole"]), 2)


def test_damage_that_is_met_while_a_save_is_being_written_keeps_the_ranks_in_step(shards, tmp_path):
    damaged = ShardSet(shutil.copytree(shards, tmp_path / "shards"))
    for sample in range(0, 205, 11):
        damage_image(damaged, sample)
    settings = [f"data.shards={tmp_path}/shards", f"run_dir={tmp_path}/run", "checkpoint.every_steps=6", "max_steps=18"]
    on_ranks(2, "slow_save", *SMALL, *settings, env=ONE_THREAD)
    assert find_checkpoint(tmp_path / "run")[1].damaged == [(0, sample) for sample in range(0, 205, 11)]


def test_too_many_damaged_images_stop_every_rank_at_a_saved_step_however_often_it_was_resumed(shards, tmp_path):
    damaged = ShardSet(shutil.copytree(shards, tmp_path / "shards"))
    early, late, last = mixture(shards, run_length=1).draw(np.array([13, 70, 100]), 0).samples.tolist()
    for sample in (early, late):
        damage_image(damaged, sample)
    command = [*FACEDIST, "train", *SMALL, f"data.shards={tmp_path}/shards", f"run_dir={tmp_path}/run", "--nproc", 2]
    run(*command, "data.max_damaged=1", "max_steps=3")
    message = only_message(run(*command, "data.max_damaged=1", "max_steps=12", "data.workers=1", check=False))
    assert re.match(
        rf"(?s)2 damaged .* data\.max_damaged \(1\).*\.tar: sample {late} at byte.*Step 6 is saved", message
    )
    assert find_checkpoint(tmp_path / "run")[1].step == 6
    shutil.copytree(shards, tmp_path / "shards", dirs_exist_ok=True)
    damage_image(damaged, last)
    run(*command, "data.max_damaged=1", "max_steps=12")
    assert find_checkpoint(tmp_path / "run")[1].damaged == [(0, last)]


def test_a_shard_that_fails_in_mid_run_costs_no_step(faces, tmp_path):
    pack(faces / "train", tmp_path / "shards", samples_per_shard=1)
    (sample,) = mixture(tmp_path / "shards", run_length=1).draw(np.array([12 * 9 + 11]), 0).samples.tolist()
    with servers.nginx(tmp_path, tmp_path) as port:
        (tmp_path / "shards" / f"shard-{sample:06d}.tar").unlink()
        settings = [f"data.shards=http://127.0.0.1:{port}/plain/shards", f"run_dir={tmp_path}/run", "data.workers=2"]
        result = run(
            *FACEDIST, "train", *SMALL, *settings, "--nproc", 2, check=False, env=ONE_THREAD | {"TMPDIR": str(tmp_path)}
        )
    assert f"shard-{sample:06d}.tar: the server answers 404\nStep 9 is saved" in only_message(result)
    assert find_checkpoint(tmp_path / "run")[1].step == 9
