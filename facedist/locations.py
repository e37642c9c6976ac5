"""Where shards lie: a path, or an HTTP or S3 URL."""

import os
import posixpath
import re
from pathlib import Path
from urllib.parse import quote

from facedist.errors import DataError


def is_url(location: str) -> bool:
    return location.startswith(("http://", "https://", "s3://"))


def local_path(text: str | Path) -> Path:
    """With `~` expanded. A name such as `~$list.csv`, which is nobody's home, stays as it is."""
    return Path(os.path.expanduser(text))  # noqa: PTH111 - where Path's own method raises


def parse_location(text: str | Path) -> str:
    """What a user typed, as an absolute path or a URL with no slash at its end."""
    if not (url := re.fullmatch(r"([A-Za-z][\w+]*)://([^/]*)(.*)", str(text), re.DOTALL)):
        return str(local_path(text).absolute())
    scheme, host, path = url[1].lower(), url[2], url[3].rstrip("/")
    if not is_url(f"{scheme}://") or not host:
        raise DataError(
            f"this {scheme}:// address cannot be read. Use a path, http://HOST, https://HOST or s3://BUCKET."
        )
    if "@" in host or (":" in host and "@" in path) or "?" in host or (scheme != "s3" and "?" in path):
        raise DataError(
            "an address may hold no password or query, because recipes and checkpoints record it and W&B receives it. "
            "Put the credentials in ~/.netrc, or for S3 in the AWS_ variables."
        )
    return f"{scheme}://{host}{path if scheme == 's3' else quote(path, safe='/%:@+,=~')}"


def join(folder: str, relative: str) -> str:
    if not is_url(folder):
        return str(Path(folder, relative))
    scheme, _, host, *path = folder.split("/")
    relative = relative if scheme == "s3:" else quote(relative)
    return f"{scheme}//{host}/" + posixpath.normpath(posixpath.join("/", *path, relative)).lstrip("/")
