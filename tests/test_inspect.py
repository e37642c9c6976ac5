"""`facedist info` and `facedist verify`."""

import json
import random
import shutil

import numpy as np
import pytest
from PIL import Image
from sets import write_foreign, write_vggface2
from support import FACEDIST, damage_image, flip_byte, jpeg, only_message, read_with_webdataset, run

from facedist.errors import DataError
from facedist.faces.contact_sheet import save_contact_sheet
from facedist.faces.images import decode_crop
from facedist.packing.index import index
from facedist.packing.pack import pack
from facedist.shards.reader import ShardSet
from facedist.shards.verify import find_damage


@pytest.fixture
def described(tmp_path):
    pack(write_vggface2(tmp_path / "in"), tmp_path / "out", samples_per_shard=5)
    return tmp_path / "out"


@pytest.mark.parametrize("suffix", ["jpg", "PNG", "webp"])
def test_a_contact_sheet_replaces_only_an_earlier_one(shards, described, tmp_path, suffix):
    path, seen = tmp_path / f"sheet.{suffix}", set()
    for folder in (shards, described):
        save_contact_sheet(ShardSet(folder), path)
        seen.add(path.read_bytes())
    assert len(seen) == 2
    for mine in (jpeg(0), b"not an image"):
        path.write_bytes(mine)
        with pytest.raises(DataError, match="is not a contact sheet"):
            save_contact_sheet(ShardSet(shards), path)
        assert path.read_bytes() == mine


def test_info_gives_counts_sizes_and_coverage_and_a_contact_sheet(described, tmp_path):
    found = json.loads(run(*FACEDIST, "info", described, "--json", "--contact-sheet", tmp_path / "sheet.png").stdout)
    samples = read_with_webdataset(described)
    sizes = sorted(len(sample["jpg"]) for sample in samples)
    assert (found["num_samples"], found["num_identities"], found["num_shards"]) == (9, 3, 2)
    assert found["images_per_identity"] == {"min": 3, "median": 3, "max": 3}
    assert found["bytes_per_image"] == {"min": sizes[0], "median": sizes[4], "max": sizes[8]}
    assert found["attributes"]["eyeglasses"] == {"labelled": 3, "values": [False, True], "counts": [1, 2]}
    text = run(*FACEDIST, "info", described).stdout
    assert "eyeglasses  3 labelled ( 33.3%)" in text
    assert "NOT aligned" in text
    first = next(sample["jpg"] for sample in samples if sample["cls"] == b"1")
    np.testing.assert_array_equal(
        np.asarray(Image.open(tmp_path / "sheet.png"))[148:260, :112], decode_crop(first, 112)
    )


def test_verify_passes_a_moved_set_and_names_all_damage(shards, tmp_path):
    folder = shutil.copytree(shards, tmp_path / "moved")
    assert "205 samples are intact" in run(*FACEDIST, "verify", folder).stdout
    damage_image(ShardSet(folder), 61)
    (folder / "shard-000000.tar").unlink()
    cut = folder / "shard-000003.tar"
    cut.write_bytes(cut.read_bytes()[: ShardSet(folder).index["offset"][204] + 9])
    result = run(*FACEDIST, "verify", folder, check=False)
    assert "is damaged" in only_message(result)
    missing, checksum, image, short, cut_off = result.stdout.splitlines()
    sample, names = read_with_webdataset(shards)[61], ShardSet(shards).manifest.identities
    assert missing.endswith("shard-000000.tar is missing.")
    assert checksum.endswith("shard-000001.tar fails its checksum.")
    assert "shard-000001.tar: sample 61 " in image
    assert image.endswith(f"(identity {names[int(sample['cls'])]}), {sample['__key__']}.jpg: the image is damaged.")
    assert "shard-000003.tar has" in short
    assert "sample 204 " in cut_off


def test_verify_names_the_sample_around_any_byte(described):
    shards, path, chance = ShardSet(described), described / "shard-000000.tar", random.Random(0)
    starts = shards.index["offset"][:5] - 512
    for at in chance.sample(range(path.stat().st_size - 1024), 60):
        flip_byte(path, at)
        _, named = find_damage(shards)
        assert f"shard-000000.tar: sample {(starts <= at).sum() - 1} " in named
        flip_byte(path, at)
    flip_byte(described / "attributes.npy", -1)
    assert ["attributes.npy is missing or damaged" in line for line in find_damage(shards)] == [True]


def test_verify_goes_on_past_a_shard_that_cannot_be_read(described):
    (described / "shard-000000.tar").unlink()
    (described / "shard-000000.tar").mkdir()
    damage_image(ShardSet(described), 6)
    unreadable, _, named = find_damage(ShardSet(described))
    assert unreadable.endswith("shard-000000.tar cannot be read past byte 0: Is a directory.")
    assert "sample 6 " in named


def test_verify_names_a_foreign_member(tmp_path):
    index([write_foreign(tmp_path / "tars")], tmp_path / "out")
    damage_image(shards := ShardSet(tmp_path / "out"), 20)
    _, named = find_damage(shards)
    assert "foreign-0001.tar: sample 20 " in named
    assert named.endswith("(identity 6), 0000020.jpg: the image is damaged.")
