"""Whether a path is there. pathlib answers no for a disk that fails, and a run would then start over or overwrite."""

import errno
import stat
from fnmatch import fnmatchcase
from pathlib import Path

_ABSENT = {errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG}


def exists(path: Path) -> bool:
    return bool(_mode(path))


def is_dir(path: Path) -> bool:
    return stat.S_ISDIR(_mode(path))


def is_file(path: Path) -> bool:
    return stat.S_ISREG(_mode(path))


def matching(folder: Path, pattern: str) -> list[Path]:
    """As `glob` for one level, by name. An absent folder has none."""
    return sorted(path for path in folder.iterdir() if fnmatchcase(path.name, pattern)) if is_dir(folder) else []


def _mode(path: Path) -> int:
    try:
        return path.stat().st_mode
    except ValueError:  # a null byte
        return 0
    except OSError as error:
        if error.errno in _ABSENT:
            return 0
        raise
