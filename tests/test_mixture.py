"""Mixing sets, subsets, and damaged samples, as the loader sees them."""

import random
import shutil
import sys
from collections import Counter

import numpy as np
import pytest
import simplejpeg
import torch
from sets import packed, write_fer_csv
from support import ROOT, damage_image, jpeg, make_folder, mixture, run

from facedist.config.loader import load_config
from facedist.data.order import BatchLayout, interleave
from facedist.data.stream import Batches, stream
from facedist.errors import ConfigError, DataError
from facedist.packing.pack import pack
from facedist.shards.reader import ShardSet


@pytest.fixture(scope="module")
def others(faces, tmp_path_factory):
    """36 images of 12 people."""
    folder = tmp_path_factory.mktemp("others")
    pack(faces / "test", folder, samples_per_shard=20)
    return folder


def read(data, steps, world_size=1, workers=0):
    """The images, labels and damaged samples of these global batches of 12."""
    layout = BatchLayout(1, world_size, 12 // world_size)
    ranks = [stream(Batches(data, layout, rank, 0), steps, workers, torch.device("cpu")) for rank in range(world_size)]
    batches = list(zip(*ranks, strict=True))
    images = [image.numpy().tobytes() for parts in batches for part in parts for image in part.images[0]]
    labels = [label for parts in batches for label in parts[0].labels[0].tolist()]
    return images, labels, [name for parts in batches for part in parts for name in part.damaged]


def pixels(image):
    return simplejpeg.decode_jpeg(image).tobytes()


@pytest.mark.parametrize("seed", range(40))
def test_positions_are_dealt_evenly_and_each_set_counts_on_from_zero(seed):
    chance = random.Random(seed)
    weights = [chance.choice([1, 2, chance.randint(1, 300)]) for _ in range(chance.randint(1, 5))]
    total = sum(weights)
    sets, places = interleave(np.arange(2 * total), weights)
    for number, weight in enumerate(weights):
        assert places[sets == number].tolist() == list(range(2 * weight))
        assert np.abs(np.cumsum(sets == number) - np.arange(1, 2 * total + 1) * weight / total).max() < len(weights)
    some, rounds = np.array(chance.choices(range(total), k=9)), 10**12
    far_sets, far_places = interleave(some + rounds * total, weights)
    assert (far_sets == sets[some]).all()
    assert (far_places == places[some] + rounds * np.array(weights)[far_sets]).all()


def test_an_epoch_of_two_sets_is_each_image_once_under_classes_of_its_own(shards, others):
    data = mixture([shards, others])
    assert (data.num_samples, data.num_classes) == (241, 53)
    names = ShardSet(shards).manifest.identities + ShardSet(others).manifest.identities
    images, labels, _ = read(data, range(21))
    expected = [(name, pixels(image)) for folder in (shards, others) for name, _, image in packed(folder)]
    assert sorted(zip((names[label] for label in labels[:241]), images, strict=False)) == sorted(expected)


def test_weights_set_each_batchs_shares_on_any_ranks_and_from_any_step(shards, others):
    data = mixture([shards, others], weights=[0.5, 1.5], run_length=4)
    images, labels, _ = read(data, range(12))
    assert ((np.array(labels) >= 41).reshape(12, 12).sum(1) == 9).all()
    assert set(Counter(image for image, label in zip(images, labels, strict=True) if label >= 41).values()) == {3}
    assert read(data, range(5, 12), world_size=3, workers=1) == (images[60:], labels[60:], [])


def test_the_order_of_a_mixture_never_changes(shards, others):
    """A run can only continue on a later version if these stay as they are."""
    draw = mixture([shards, others], weights=[1, 2], max_images=30, subset_seed=1).draw(np.array([0, 1, 2, 10**12]), 0)
    assert (draw.sets.tolist(), draw.samples.tolist()) == ([1, 1, 0, 0], [15, 16, 28, 98])


def chosen(data):
    return set(data.draw(np.arange(data.num_samples), 0).samples.tolist())


def test_subsets_are_seeded_and_nested_and_keep_their_labels(shards, tmp_path):
    assert chosen(mixture(shards, max_images=20)) < chosen(mixture(shards, max_images=50))
    assert chosen(mixture(shards, max_identities=3)) < chosen(mixture(shards, max_identities=9))
    assert len(chosen(mixture(shards, max_images=20)) & chosen(mixture(shards, max_images=20, subset_seed=1))) < 8
    assert mixture(shards, max_images=999, max_identities=99).fingerprint == mixture(shards).fingerprint
    (tmp_path / "gone.txt").write_text("synthetic_0003\nsynthetic_0040\n")
    owner = {pixels(image): name for name, _, image in packed(shards)}
    for settings, num_images, num_classes in [
        ({"max_identities": 9}, 45, 9),
        ({"max_images": 20}, 20, None),
        ({"max_identities": 4, "max_images": 19}, 19, 4),
        ({"exclude": tmp_path / "gone.txt"}, 195, 39),
    ]:
        data = mixture(shards, **settings)
        images, labels, _ = read(data, range(17))
        pairs = {(label, owner[image]) for image, label in zip(images, labels, strict=True)}
        assert len(set(images[:num_images])) == len(set(images)) == data.num_samples == num_images
        assert len({name for _, name in pairs}) == data.num_classes == (num_classes or data.num_classes)
        assert sorted(label for label, _ in pairs) == list(range(data.num_classes))
        assert data.fingerprint != mixture(shards).fingerprint
    assert not {"synthetic_0003", "synthetic_0040"} & {name for _, name in pairs}


def test_sets_that_cannot_be_mixed_are_refused(faces, shards, tmp_path):
    pack(faces / "test", tmp_path / "small", image_size=64)
    pack(write_fer_csv(tmp_path / "fer.csv"), tmp_path / "fer")
    shutil.copytree(shards, tmp_path / "copy")
    for name, message in [("small", "Repack one with --image-size"), ("fer", "no identities"), ("copy", "are one set")]:
        with pytest.raises(DataError, match=message):
            mixture([shards, tmp_path / name])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.shards=[a, b]", "data.weights=[1]"], r"1 number\(s\) for the 2 set\(s\)"),
        (["data.shards=[a, b]", "data.weights=[1, 0]"], "greater than 0"),
        (["data.shards=[]"], "a path or a URL"),
        (["data.shards=gs://bucket/faces"], "gs:// address cannot be read"),
        (["data.shards=a", "data.cache_gib=5"], "no effect without cache"),
        (["data.shards=a", "data.subset_seed=5"], "no effect without max_images"),
    ],
)
def test_wrong_data_settings_are_named(overrides, message):
    with pytest.raises(ConfigError, match=message):
        load_config("tiny", overrides)


def test_a_list_of_sets_may_be_typed():
    config = load_config("tiny", ["data.shards=[/data/007, 'https://host/a b/', s3://bucket/x]"])
    assert config.data.shards == ["/data/007", "https://host/a%20b", "s3://bucket/x"]


@pytest.mark.parametrize(
    "url", ["https://me:secret@host/faces", "https://host/faces?token=secret", "s3://key:secret/x@bucket"]
)
def test_a_secret_in_an_address_is_refused_and_not_repeated(url):
    with pytest.raises(ConfigError, match="netrc") as error:
        load_config("tiny", [f"data.shards={url}"])
    assert "secret" not in str(error.value)


@pytest.mark.parametrize("settings", [{}, {"max_images": 150}])
def test_a_damaged_image_gives_way_to_one_of_its_class_on_any_ranks(shards, tmp_path, settings):
    data = mixture(shutil.copytree(shards, tmp_path / "copy"), **settings)
    images, labels, _ = read(data, range(12))
    sample = int(data.draw(np.array([7]), 0).samples[0])
    damage_image(data.subsets[0].shards, sample)
    found, found_labels, damaged = read(data, range(12))
    assert (found[:7] + found[8:], found_labels) == (images[:7] + images[8:], labels)
    every = zip(*read(mixture(shards, **settings), range(18))[:2], strict=True)
    assert found[7] in {image for image, label in every if label == labels[7]} - {images[7]}
    assert damaged == [[0, sample]]
    assert read(data, range(12), world_size=3, workers=1) == (found, labels, damaged)


def test_a_damaged_image_with_no_other_of_its_class_is_grey(tmp_path):
    pack(make_folder(tmp_path / "in", {"a/1.jpg": jpeg(0), "b/1.jpg": jpeg(1)}), tmp_path / "out")
    data = mixture(tmp_path / "out")
    damage_image(data.subsets[0].shards, int(data.subsets[0].shards.samples_of(0)[0]))
    images, labels, damaged = read(data, range(1))
    assert set(zip(labels, images, strict=True)) == {(0, b"\x80" * 112 * 112 * 3), (1, pixels(jpeg(1)))}
    assert len(damaged) == 6


@pytest.mark.parametrize("share", [1, 0.5])
def test_a_workers_private_memory_does_not_grow_with_the_set(tmp_path, share):
    """The larger set has an index of 80 MB and names of 12 MB, and its subset a list of 8 MB."""
    script = ROOT / "benchmarks" / "worker_memory.py"
    small, large = (int(run(sys.executable, script, tmp_path / str(n), n, share).stdout) for n in (10_000, 4_000_000))
    assert large - small < 6 << 20
