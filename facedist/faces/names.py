"""Which of a folder's entries are images, by their names."""

import os
from pathlib import Path

_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff"),
    *(".pgm", ".ppm", ".gif", ".avif", ".heic", ".heif"),
)
_LITTER = {"__macosx", "@eadir", "$recycle.bin", "lost+found", "thumbs.db", "desktop.ini", "icon\r"}


def list_folder(folder: str | Path) -> list[os.DirEntry[str]]:
    """A folder's entries by name, without the litter of operating systems, such as `._photo.jpg`."""
    with os.scandir(folder) as entries:
        kept = [entry for entry in entries if not is_litter(entry.name)]
    return sorted(kept, key=lambda entry: entry.name)


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def is_image_name(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)
