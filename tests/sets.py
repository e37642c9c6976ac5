"""Faithful small copies of the data sets that cannot be shared, and a way to read back what was packed."""

import io
import json
import tarfile

import numpy as np
from support import encoded, jpeg, make_folder, read_with_webdataset

from facedist.faces.align import template
from facedist.faces.synthetic import draw_face
from facedist.packing.pack import pack
from facedist.shards.reader import ShardSet

VGG_PEOPLE = {"n000002": "train", "n000001": "test", "n000007": "train", "n000009": "train"}
VGG_META = """Class_ID, Name, Sample_Num, Flag, Gender
n000001, "Test_Person", 3, 0, m
n000002, "First_Person", 3, 1, f
n000007, "Žofie_Nováková", 300, 1, f
n000008, "Not_Here", 300, 1, m
n000009, "James_Marshall,_Jr.", 300, 1, m
"""
EXPRESSIONS = ["angry", "disgust", "fear", "happy", "sad", "surprise", "neutral"]
HAIR = ["Black_Hair", "Brown_Hair", "Gray_Hair", "Blond_Hair"]
VGG_ATTRIBUTES = [
    "Male",
    *HAIR,
    "Long_Hair",
    "Mustache_or_Beard",
    "Wearing_Hat",
    "Eyeglasses",
    "Sunglasses",
    "Mouth_Open",
]
MAAD_ATTRIBUTES = """
    Male Young Middle_Aged Senior Asian White Black Rosy_Cheeks Shiny_Skin Bald Wavy_Hair Receding_Hairline Bangs
    Sideburns Black_Hair Blond_Hair Brown_Hair Gray_Hair No_Beard Mustache 5_o_Clock_Shadow Goatee Oval_Face Square_Face
    Round_Face Double_Chin High_Cheekbones Chubby Obstructed_Forehead Fully_Visible_Forehead Brown_Eyes Bags_Under_Eyes
    Bushy_Eyebrows Arched_Eyebrows Mouth_Closed Smiling Big_Lips Big_Nose Pointy_Nose Heavy_Makeup Wearing_Hat
    Wearing_Earrings Wearing_Necktie Wearing_Lipstick No_Eyewear Eyeglasses Attractive
""".split()  # noqa: SIM905


def packed(folder):
    """Each sample as stock webdataset reads it: (class name, attributes, JPEG), by key. The arrays must agree."""
    shards, found = ShardSet(folder), read_with_webdataset(folder)
    manifest = shards.manifest
    assert [int(sample["cls"]) for sample in found] == shards.index["label"].tolist()
    described = [json.loads(sample.get("json", "{}")) for sample in found]
    assert described == [
        {each.name: each.values[code] for each, code in zip(manifest.attributes, codes, strict=True) if code >= 0}
        for codes in shards.attribute_codes()
    ]
    by_key = sorted(zip(found, described, strict=True), key=lambda pair: pair[0]["__key__"])
    return [(manifest.classes[int(sample["cls"])], attributes, sample["jpg"]) for sample, attributes in by_key]


def write_vggface2(root):
    """Three images for each person, of 200, 201 and 260 pixels."""
    files = {"meta/identity_meta.csv": VGG_META.encode(), "train_list.txt": b""}
    for split in ("train", "test"):
        rows = ["NAME_ID," + ",".join(f"P{point}{axis}" for point in "12345" for axis in "XY")]
        for person in (person for person, own in VGG_PEOPLE.items() if own == split):
            for number, side in enumerate((200, 201, 260), 1):
                files[f"{split}/{person}/000{number}_01.jpg"] = jpeg(10 * int(person[1:]) + number, side)
                rows.append(f'"{person}/000{number}_01",' + ",".join(map(str, (template(112) + 40).ravel())))
        files[f"bb_landmark/loose_landmark_{split}.csv"] = "\n".join(rows).encode()
    files["attributes/09-Eyeglasses.txt"] = (
        b"n000002/0001_01.jpg\t1\r\nn000002/0003_01.jpg\t0\r\nn000500/0001_01.jpg\t1\r\n"
    )
    files["MAAD_Face.csv"] = (
        b"Filename,Identity,Bald,Eyeglasses\nn000002/0001_01.jpg,2,-1,-1\nn000002/0002_01.jpg,2,0,1\nn000009/0003_01.jpg,9,1,0\n"
    )
    return make_folder(root, files)


def _labelled_people(names, people=12, pictures=8):
    """VGGFace2's folders and its genders, and each image's random attributes. Only a hat shows, as a dark band."""
    chance, files, labels, meta = np.random.default_rng(0), {}, {}, [VGG_META.splitlines()[0]]
    for person in range(people):
        meta.append(f'n{person:06d}, "Person_{person}", {pictures}, 1, {"fm"[person % 2]}')
        for picture in range(pictures):
            name, face, hair = f"n{person:06d}/{picture:04d}_01.jpg", draw_face(person, picture), chance.integers(5)
            labels[name] = dict(zip(names, (chance.random(len(names)) < 0.4).tolist(), strict=True))
            labels[name] |= {"Male": bool(person % 2)} | {color: hair == place for place, color in enumerate(HAIR)}
            if labels[name]["Wearing_Hat"]:
                face.paste((0, 0, 90), (0, 0, 112, 30))
            files[f"train/{name}"] = encoded(face, "JPEG")
    return files | {"identity_meta.csv": "\n".join(meta).encode()}, labels


def pack_maad_face(root):
    """Shards of 96 images of 12 people, with `gender` and MAAD-Face's 47 attributes, of which a fifth are unknown."""
    (files, labels), chance = _labelled_people(MAAD_ATTRIBUTES), np.random.default_rng(1)
    rows = [["Filename", "Identity", *MAAD_ATTRIBUTES]]
    for name, own in labels.items():
        rows.append([name, int(name[1:7]), *(0 if chance.random() < 0.2 else 2 * int(yes) - 1 for yes in own.values())])
    files["MAAD_Face.csv"] = "\n".join(",".join(map(str, row)) for row in rows).encode()
    pack(make_folder(root / "source", files), root / "shards")
    return root / "shards"


def pack_vggface2(root):
    """Shards of 96 images of 12 people. All have `gender`, and every eighth has VGGFace2's 11 attributes."""
    files, labels = _labelled_people(VGG_ATTRIBUTES)
    for number, attribute in enumerate(VGG_ATTRIBUTES, 1):
        lines = [f"{name}\t{int(labels[name][attribute])}\r\n" for name in list(labels)[::8]]
        files[f"attributes/{number:02d}-{attribute}.txt"] = "".join(lines).encode()
    pack(make_folder(root / "source", files), root / "shards")
    return root / "shards"


def write_cacd(root):
    names = ["53_Robin_Williams_0001", "62_Robin_Williams_0012", "14_Chlo\u00eb_Grace_Moretz_0002", "40_50_Cent_0003"]
    return make_folder(root, {f"CACD2000/{name}.jpg": jpeg(number, 250) for number, name in enumerate(names)})


def write_fer_csv(path, header="emotion,pixels,Usage"):
    """Row N has expression N % 7, and a ramp from left to right that starts at N."""
    lines = [header]
    for number, usage in enumerate(["Training"] * 14 + ["PublicTest"] * 3 + ["PrivateTest"] * 2):
        pixels = " ".join(map(str, np.tile(number + 4 * np.arange(48), 48)))
        row = {"emotion": str(number % 7), "pixels": pixels, "Usage": usage}
        lines.append(",".join(row[name.strip()] for name in header.split(",")))
    path.write_text("\n".join(lines) + "\n")
    return path


def tar_bytes(members, tar_format=tarfile.USTAR_FORMAT):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=tar_format) as tar:
        for name, content in members:
            header = tarfile.TarInfo(name)
            header.size = len(content)
            tar.addfile(header, io.BytesIO(content))
    return file.getvalue()


def write_foreign(root, sizes=(7, 50, 113), per_class=10):
    """Through the stock writer, sorted by class. Sample N has the image jpeg(N) and the class 3 * (N // per_class)."""
    import webdataset

    root.mkdir()
    for shard, first in enumerate(np.cumsum([0, *sizes[:-1]]).tolist()):
        with webdataset.TarWriter(str(root / f"foreign-{shard:04d}.tar")) as tar:
            for number in range(first, first + sizes[shard]):
                tar.write({"__key__": f"{number:07d}", "jpg": jpeg(number), "cls": 3 * (number // per_class)})
    return f"{root}/foreign-{{0000..{len(sizes) - 1:04d}}}.tar"
