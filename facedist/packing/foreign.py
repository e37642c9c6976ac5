"""WebDataset tars that something else wrote: an image and a `.cls` under each key."""

import os
import uuid
import zlib
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from facedist.errors import DataError
from facedist.faces.names import is_image_name, is_litter
from facedist.files import flush_to_disk
from facedist.locations import is_url
from facedist.packing.source import Source, number_classes, stamp_files
from facedist.packing.staging import Result, Staging
from facedist.packing.tar import read_members
from facedist.packing.tar_streams import open_tar
from facedist.packing.workers import Tick, in_workers
from facedist.shards.reader import read_image
from facedist.shards.record import INDEX_ROW
from facedist.tables import plain_number
from facedist.terminal import Meter, printable, say

_MAX_LABEL_BYTES = 256
_MEMBERS_PER_TICK = 1000


def scan_tar(read: Callable[[int], bytes], where: str, keep: Callable[[bytes, int], int], tick: Tick) -> Result:
    """Pair images with labels, adjacent or not. `keep` takes an image and its offset, and returns the offset to
    record, or raises DataError to leave it out.
    """
    images: dict[str, tuple[str, tuple[int, int, int] | str]] = {}  # a name, and its place or its problem
    labels: dict[str, str] = {}
    classes: dict[str, int] = {}
    rows, names, unreadable, others = [], [], [], Counter[str]()

    def pair(image_key: str, label_key: str) -> None:
        (name, place), label = images.pop(image_key), labels.pop(label_key)
        if isinstance(place, str):
            unreadable.append(f"{name}: {place}")
        elif not label or not label.isprintable() or "\ufffd" in label or label.startswith("-"):
            unreadable.append(f"{name}: its .cls member holds no class")
        else:
            rows.append((*place, classes.setdefault(plain_number(label) or label, len(classes))))
            names.append(name)

    for count, (name, offset, content) in enumerate(read_members(read, where)):
        if count % _MEMBERS_PER_TICK == 0:
            tick(0)
        key, _, suffix = name.rpartition(".")
        if is_litter(name.rpartition("/")[2]) or "__MACOSX/" in name:
            continue
        if suffix.lower() == "cls":
            if key in labels:
                unreadable.append(f"{name}: it has no image")
            labels[key] = content.decode("utf-8-sig", "replace").strip() if len(content) <= _MAX_LABEL_BYTES else ""
        elif is_image_name(name):
            if key in images:
                unreadable.append(f"{images[key][0]}: it has no .cls member of its own")
            try:
                images[key] = name, (keep(content, offset), len(content), zlib.crc32(content))
            except DataError as error:
                images[key] = name, str(error)
        else:
            others[suffix[-20:]] += 1
        if key in images and key in labels:
            pair(key, key)
    stems = Counter(key.rpartition(".")[0] for key in images)
    for key in list(images):  # KEY.face.jpg, if it is the only image beside KEY.cls
        if (stem := key.rpartition(".")[0]) in labels and stems[stem] == 1:
            pair(key, stem)
    paired = {name.rpartition(".")[0] for name in names}
    for key, (name, _) in images.items():
        if key.rpartition(".")[0] in paired:  # KEY.mask.png beside KEY.jpg
            others[name.rpartition(".")[2]] += 1
        else:
            unreadable.append(f"{name}: it has no .cls member")
    unreadable += [f"{key}.cls: it has no image" for key in labels]
    found = np.array(rows, INDEX_ROW)
    order = np.argsort(found["offset"])
    facts = {"classes": list(classes), "others": others, "unreadable": [printable(f"{where}: {x}") for x in unreadable]}
    named = np.array([os.fsencode(name)[-_MAX_LABEL_BYTES:] for name in names], bytes)
    return Result(facts, {"rows": found[order], "names": named[order]})


class Scans:
    """What `scan` finds in each tar, joined: rows of an index, whose labels are into `identities`."""

    def __init__(self, tars: list[str], staging: Staging, settings: str, scan: Callable[[int, Tick], Result]) -> None:
        def remembered(number: int, tick: Tick) -> Result:
            # Only a file on a disk can be known to be unchanged.
            stamp = stamp_files([tars[number]]) if tars[number].startswith("/") else uuid.uuid4().hex
            result = staging.remember(f"scan-{number:06d}", [settings, stamp], lambda: scan(number, tick))
            tick(1)
            return Result(result.facts, {"rows": result.arrays["rows"]})

        self.facts, parts, classes, others = [], [], dict[str, int](), Counter[str]()
        with Meter("scan", len(tars), images_per_unit=0) as meter, in_workers(remembered, len(tars), meter) as results:
            for facts, arrays in results:
                own = [classes.setdefault(name, len(classes)) for name in facts.pop("classes")]
                arrays["rows"]["label"] = np.array(own, np.uint32)[arrays["rows"]["label"]]
                parts.append(arrays["rows"])
                others.update(facts["others"])
                self.facts.append(facts)
        self.ends, self.rows = np.cumsum([len(part) for part in parts]), np.concatenate(parts)
        self.unreadable = [line for facts in self.facts for line in facts["unreadable"]]
        passed_over = printable(", ".join(f"{count:,} .{suffix}" for suffix, count in others.most_common(5)))
        if not len(self.rows):
            staging.give_up()
            found = self.unreadable[0] if self.unreadable else f"{tars[0]} has {passed_over or 'no members'}"
            raise DataError(f"no sample has both a usable image and a .cls member, as KEY.jpg and KEY.cls. {found}.")
        if others:
            say(f"Passed over members that are neither a sample's image nor its .cls: {passed_over}.")
        self.identities, self.rows["label"] = number_classes(list(classes), self.rows["label"])


class TarSource(Source):
    """A plain tar on a disk is read where it lies. The images of any other are first copied into `staging`."""

    def __init__(self, tars: list[str], staging: Staging) -> None:
        self._tars, self._staging = tars, staging
        self._scans = scans = Scans(tars, staging, "pack", self._scan)
        super().__init__("webdataset", scans.identities, scans.rows["label"].astype(np.int64))
        self._files = [str(self._spool(n)) if facts["spooled"] else tars[n] for n, facts in enumerate(scans.facts)]
        self.unreadable = scans.unreadable

    def reader(self) -> AbstractContextManager[Callable[[int], bytes]]:
        return nullcontext(self._read)

    def describe(self, number: int) -> str:
        tar = int(self._scans.ends.searchsorted(number, "right"))
        name = np.load(self._spool(tar).with_suffix(".npy"), mmap_mode="r")[number - self._scans.ends[tar]]
        return printable(f"{self._tars[tar]}: {os.fsdecode(name)}")

    def stamp(self, numbers: NDArray[np.int64]) -> str:
        return self._scans.rows[numbers].tobytes().hex()

    def _read(self, number: int) -> bytes:
        image = read_image(self._files[self._scans.ends.searchsorted(number, "right")], self._scans.rows[number])
        if image is None:
            raise DataError("it has changed since it was first read")
        return image

    def _spool(self, number: int) -> Path:
        return self._staging.folder / f"spool-{number:06d}"

    def _scan(self, number: int, tick: Tick) -> Result:
        where = self._tars[number]

        def keep(image: bytes, offset: int) -> int:
            if spooled:
                offset = spool.tell()
                spool.write(image)
            return offset

        with open_tar(where) as (read, is_plain), self._spool(number).open("wb", buffering=1 << 20) as spool:
            spooled = not is_plain or is_url(where)
            result = scan_tar(read, where, keep, tick)
        np.save(names := self._spool(number).with_suffix(".npy"), result.arrays.pop("names"))
        for path in (self._spool(number), names):
            flush_to_disk(path)
        result.facts.update(spooled=spooled, files=[self._spool(number).name, names.name])
        return result
