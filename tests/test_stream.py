import io
import os
import random
import shutil
import threading
import time

import numpy as np
import pytest
import torch
from PIL import Image
from support import mixture, read_with_webdataset

from facedist.data.order import BatchLayout, samples_at
from facedist.data.stream import Batches, stream
from facedist.data.transforms import DRAWS_PER_IMAGE, Augment, Preprocess
from facedist.errors import ConfigError, DataError
from facedist.seeding import permute, uniforms

CPU = torch.device("cpu")


@pytest.mark.parametrize("seed", range(40))
def test_each_epoch_holds_each_sample_once_however_it_is_asked_for(seed):
    chance = random.Random(seed)
    count, run_length = chance.choice([1, 2, 17, 256, chance.randint(3, 5000)]), chance.choice([1, 3, 16, 64])
    order = samples_at(np.arange(3 * count), count, run_length, seed)
    assert (np.sort(order.reshape(3, count)) == np.arange(count)).all()
    some = np.array(chance.choices(range(3 * count), k=20))
    assert (samples_at(some, count, run_length, seed) == order[some]).all()


def test_epochs_and_seeds_differ_in_order_and_in_cuts():
    first, second = samples_at(np.arange(8000), 4000, 16, 0).reshape(2, -1)
    other_seed = samples_at(np.arange(4000), 4000, 16, 1)
    assert (first == second).mean() < 0.02
    assert (first == other_seed).mean() < 0.02
    assert (np.diff(first.reshape(-1, 16)) % 4000 == 1).all()
    assert len({samples_at(np.array([4000 * epoch]), 4000, 16, 0)[0] % 16 for epoch in range(20)}) > 8


def test_the_order_is_uniform():
    counts = np.zeros((5, 5))
    for seed in range(1000):
        counts[np.arange(5), permute(np.arange(5), 5, seed)] += 1
    assert 150 < counts.min() <= counts.max() < 250
    order = permute(np.arange(50_000), 50_000, 0)
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.02


def test_the_order_of_a_huge_set_needs_no_table_and_never_changes():
    """A run can only continue on a later version if these stay as they are."""
    assert samples_at(np.array([0, 1, 16, 10**13]), 10**12, 16, 0).tolist() == [
        604458520133,
        604458520134,
        41713724629,
        355136172658,
    ]


def global_batches(shards, world_size, micro_batch_size=99, workers=0, steps=range(20), device="cpu"):
    """Each step's images, draws and labels in the order of their positions. Step 17 spans two epochs."""
    layout = BatchLayout.derive(12, world_size, micro_batch_size)
    ranks = [
        stream(Batches(mixture(shards, run_length=5), layout, rank, 0), steps, workers, torch.device(device))
        for rank in range(world_size)
    ]
    result = []
    for parts in zip(*ranks, strict=True):
        assert all(torch.equal(part.labels, parts[0].labels) for part in parts)
        images, draws = (torch.stack([part[field] for part in parts], 1).flatten(0, 2).cpu() for field in (0, 1))
        result.append((images, draws, parts[0].labels.flatten().cpu()))
    return result


@pytest.mark.parametrize(("world_size", "micro_batch_size", "workers"), [(1, 4, 0), (2, 99, 1), (3, 2, 0), (1, 99, 3)])
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_batches_are_the_same_on_any_ranks_passes_and_workers(shards, world_size, micro_batch_size, workers):
    found = global_batches(shards, world_size, micro_batch_size, workers)
    torch.testing.assert_close(found, global_batches(shards, 1), rtol=0, atol=0)


def test_a_full_shared_memory_is_an_error_and_not_a_hang(shards, monkeypatch):
    def fail(tensor):
        raise RuntimeError("unable to allocate shared memory(shm) for file </torch_1>: No space left on device (28)")

    monkeypatch.setattr(torch.Tensor, "share_memory_", fail)
    with pytest.raises(DataError, match="shm-size"):
        global_batches(shards, 1, workers=1)


@pytest.mark.parametrize("workers", [1, 2])
def test_workers_that_run_ahead_never_write_over_a_batch_in_use(shards, workers, monkeypatch):
    expected, copy = global_batches(shards, 1, steps=range(15)), torch.Tensor.to

    def copy_late(tensor, *args, **options):
        time.sleep(0.01)
        return copy(tensor, *args, **options)

    monkeypatch.setattr(torch.Tensor, "to", copy_late)
    kept = list(stream(Batches(mixture(shards, run_length=5), BatchLayout(1, 1, 12), 0, 0), range(15), workers, CPU))
    assert len(kept) == 15
    assert all(torch.equal(batch.images[0], images) for batch, (images, _, _) in zip(kept, expected, strict=True))


def test_reads_of_several_batches_wait_together(shards, monkeypatch):
    """No read returns until 32 have begun. A batch has only 12."""
    read, begun, all_begun = os.pread, [], threading.Event()

    def slow_read(*arguments):
        begun.append(arguments)
        if len(begun) >= 32:
            all_begun.set()
        assert all_begun.wait(20)
        return read(*arguments)

    monkeypatch.setattr(os, "pread", slow_read)
    assert len(list(stream(Batches(mixture(shards, run_length=1), BatchLayout(1, 1, 12), 0, 0), range(6), 0, CPU))) == 6


@pytest.mark.parametrize("workers", [0, 2])
def test_a_shard_that_vanishes_is_named(shards, tmp_path, workers):
    batches = Batches(mixture(shutil.copytree(shards, tmp_path / "copy"), run_length=5), BatchLayout(1, 1, 12), 0, 0)
    (tmp_path / "copy" / "shard-000002.tar").unlink()
    with pytest.raises(FileNotFoundError, match=r"shard-000002\.tar"):
        list(stream(batches, range(20), workers, CPU))


def test_a_stream_can_start_at_any_step(shards):
    torch.testing.assert_close(
        global_batches(shards, 2, steps=range(7, 20)), global_batches(shards, 1)[7:], rtol=0, atol=0
    )


@pytest.mark.gpu
def test_batches_copied_ahead_to_a_gpu_are_intact(shards):
    torch.testing.assert_close(
        global_batches(shards, 1, workers=2, device="cuda"), global_batches(shards, 1), rtol=0, atol=0
    )


def test_an_epoch_is_every_face_with_its_label_as_pillow_decodes_it(shards):
    found = [
        (image.numpy().tobytes(), int(label))
        for images, _, labels in global_batches(shards, 3)
        for image, label in zip(images, labels, strict=True)
    ]
    expected = [
        (Image.open(io.BytesIO(sample["jpg"])).tobytes(), int(sample["cls"])) for sample in read_with_webdataset(shards)
    ]
    assert sorted(found[:205]) == sorted(expected)


@pytest.mark.parametrize(
    ("batch", "ranks", "limit", "expected"), [(1024, 8, 128, (1, 128)), (1024, 2, 100, (8, 64)), (42, 2, 8, (3, 7))]
)
def test_accumulation_follows_from_the_global_batch(batch, ranks, limit, expected):
    layout = BatchLayout.derive(batch, ranks, limit)
    assert (layout.micro_steps, layout.micro_batch_size) == expected


def test_a_batch_that_ranks_cannot_share_lists_the_counts_that_can():
    with pytest.raises(ConfigError, match=r"20, which 3 ranks .* 1, 2, 4, 5, 10, 20\."):
        BatchLayout.derive(20, 3, 256)


def test_draws_are_uniform_and_independent():
    draws = uniforms(np.arange(20_000), DRAWS_PER_IMAGE, 0)
    assert 0 <= draws.min() <= draws.max() < 1
    np.testing.assert_allclose(draws.mean(0), 0.5, atol=0.01)
    np.testing.assert_allclose(np.corrcoef(draws.T), np.eye(DRAWS_PER_IMAGE), atol=0.03)


@pytest.mark.parametrize(
    ("setting", "draw", "expected"),
    [
        ({}, 0, lambda image: image.flip(2)),
        ({}, 1, lambda image: image),
        ({"flip": False}, 0, lambda image: image),
        ({"rotation_degrees": 90}, 1, lambda image: image.rot90(1, (1, 2))),
        ({"shift": 0.25}, 1, lambda image: image[:, [0, 0, *range(6)]][:, :, [0, 0, *range(6)]]),
        ({"brightness": 0.5}, 1, lambda image: (image * 1.5).clamp(max=255)),
        (
            {"flip": False, "saturation": 1},
            0,
            lambda image: (image * torch.tensor([0.299, 0.587, 0.114])).sum(3, True).expand_as(image),
        ),
        ({"zoom": 0.5, "rotation_degrees": 9, "contrast": 1}, 0.5, lambda image: image),
    ],
)
def test_augmentation_does_what_its_settings_say(setting, draw, expected):
    image = torch.randint(256, (1, 8, 8, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    found = Augment(**setting)(image, torch.full((1, DRAWS_PER_IMAGE), float(draw)))
    torch.testing.assert_close(found.float(), expected(image).float(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("size", [56, 112, 224])
def test_preprocessing_matches_pillow(faces, size):
    image, mean, std = Image.open(next(faces.glob("train/*/*"))), (0.4, 0.5, 0.6), (0.2, 0.3, 0.4)
    found = Preprocess(size, mean, std)(torch.from_numpy(np.array(image))[None])[0].permute(1, 2, 0).numpy()
    expected = np.asarray(image.resize((size, size), Image.Resampling.BICUBIC))
    assert np.abs((found * std + mean) * 255 - expected).mean() < 1
