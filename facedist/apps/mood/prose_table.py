"""A table whose cells may be long, of many lines, or in Japanese."""

import csv
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from facedist.errors import DataError
from facedist.files import decode, read_bytes
from facedist.tables import DELIMITERS, TITLE_ROWS, column_name, split_lines, split_rows

# Japanese punctuation and kana. As Western text they would start with an unused byte, a low quote or a florin sign.
_CP932_SIGNS = re.compile(rb"\x81[\x40-\xac]|\x82[\x9f-\xf1]|(?:\x83[\x40-\x96]){2}")
# What a kanji or half-width kana looks like, unless it is a quote, dash or accent within a Western word.
_CP932_DOUBTS = re.compile(
    rb"[\x81-\x90\x98\x99\x9b]|[\xa6-\xdf]{2}"
    rb"|[\x91-\x9f\xe0-\xfc](?![A-Za-z]{2}|(?<=[A-Za-z\xe0-\xfc].)[A-Za-z\xe0-\xfc])"
)


def read_prose_table(
    path: Path, columns: Mapping[str, Sequence[str]], *, required: Sequence[str], max_bytes: int
) -> list[tuple[int, dict[str, str]]]:
    """Each row's first line and its cells by column.

    `columns` has the names that a header may give to each, the best first. An absent cell is empty.
    """
    text = _decode(read_bytes(path, max_bytes=max_bytes), path)
    header_line, delimiter, header = _find_header(path, text, {name: columns[name] for name in required})
    names, places = [column_name(cell) for cell in header], {}
    for column, known in columns.items():
        if name := next((name for name in known if name in names), None):
            if names.count(name) > 1:
                raise DataError(f"{path}, line {header_line}: two columns are called {name}. Rename one.")
            places[column] = names.index(name)
    rows, usual_limit = [], csv.field_size_limit(max_bytes)
    try:
        for line, cells in split_rows(path, text, delimiter, multiline=True):
            if line <= header_line or cells == header:  # files that were joined repeat their header
                continue
            if len(cells) > len(header):
                raise DataError(
                    f"{path}, line {line}: it has {len(cells)} cells, and the header {len(header)}. "
                    f"Name every column, and put double quotes around a cell that holds {delimiter!r}."
                )
            found = {column: cells[place] for column, place in places.items() if place < len(cells)}
            rows.append((line, dict.fromkeys(columns, "") | found))
    finally:
        csv.field_size_limit(usual_limit)
    return rows


def _decode(data: bytes, path: Path) -> str:
    """Excel saves cp932 in Japan and cp1252 in the West, and a curly quote with a letter after it is a kanji too."""
    if _CP932_SIGNS.search(data):
        return decode(data, path, "cp932")
    text = decode(data, path)
    is_western = text.encode("cp1252", "replace") == data
    if is_western and (doubt := _CP932_DOUBTS.search(data)) and "\ufffd" not in data.decode("cp932", "replace"):
        line = len(data[: doubt.end()].splitlines())
        raise DataError(f"{path}, line {line}: it could be Shift-JIS or Western (cp1252) text. Save the file as UTF-8.")
    return text


def _find_header(path: Path, text: str, columns: Mapping[str, Sequence[str]]) -> tuple[int, str, list[str]]:
    """Its line, delimiter and cells. Prose is full of commas, so only the header can tell the delimiter."""
    lines = enumerate(split_lines(text), 1)
    for line, content in islice(((line, content) for line, content in lines if content.strip()), TITLE_ROWS):
        for delimiter in DELIMITERS:
            with suppress(DataError):
                for _, cells in split_rows(path, content, delimiter, multiline=False):
                    if all(set(known) & set(map(column_name, cells)) for known in columns.values()):
                        return line, delimiter, cells
    raise DataError(f"{path} has no header that names the columns {' and '.join(columns)}. Add it as the first line.")
