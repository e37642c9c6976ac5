"""Tables that people save, from a spreadsheet or by hand."""

import csv
import re
import unicodedata
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from facedist.errors import DataError
from facedist.files import read_text

# What a column of identities may be called.
IDENTITY_COLUMNS = (
    *("identity", "identity_id", "class_id", "class", "person", "person_id"),
    *("subject", "subject_id", "label", "name"),
)
TITLE_ROWS = 10  # within which a header must come
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
DELIMITERS = "\t;,"
_LINES_TO_FIND_DELIMITER = 200

Row = tuple[int, list[str]]  # a line's number, and its cells


def read_table(path: Path, *, max_bytes: int, spaces_divide: bool = True) -> Iterator[Row]:
    """Each row, split at tabs, semicolons, commas or else spaces. Blank padding is dropped."""
    text = read_text(path, max_bytes=max_bytes)
    yield from split_rows(path, text, find_delimiter(text, " " if spaces_divide else "\t"), multiline=False)


def split_rows(path: Path, text: str, delimiter: str, *, multiline: bool) -> Iterator[Row]:
    """The rows of `text`, which came from `path`. `multiline` lets a cell in quotes hold line breaks."""
    taken = split_lines(text)  # follows the reader, for rows of many lines
    reader, line = csv.reader(split_lines(text), delimiter=delimiter, skipinitialspace=True), 1
    try:
        for row in reader:
            if multiline:
                _check_quotes(path, line, list(islice(taken, reader.line_num - line + 1)), delimiter)
            elif reader.line_num > line:  # it would swallow the rows that follow
                raise DataError(f"{path}, line {line}: a quote is not closed, or a cell holds a line break. Remove it.")
            cells = list(map(str.strip, row))
            while cells and not cells[-1]:
                cells.pop()
            if cells and not (line == 1 and cells[0].startswith("sep=")):  # Excel's own first line
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{path}, line {reader.line_num}: {error}.") from None


def split_lines(text: str) -> Iterator[str]:
    return map(re.Match.group, _LINE.finditer(text))


def _check_quotes(path: Path, line: int, lines: list[str], delimiter: str) -> None:
    """A quote left open swallows rows until the file ends, or until the next quote, which then has text after it."""
    try:
        if lines[1:]:
            unpadded = (re.sub('" +', '"', line) for line in lines)
            next(csv.reader(unpadded, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        raise DataError(
            f'{path}, line {line}: a quote is not closed. Close it, and write a quote inside a cell twice ("").'
        ) from None


def find_delimiter(text: str, otherwise: str = " ") -> str:
    # Not csv.Sniffer, which needs rows of one length; nor StringIO, which holds four bytes for each letter.
    lines = list(islice(filter(str.strip, split_lines(text)), _LINES_TO_FIND_DELIMITER))
    bare = [re.sub(r'"[^"]*"', "", line) for line in lines]
    counts = {mark: sum(mark in line for line in bare) for mark in DELIMITERS}
    delimiter = max(counts, key=counts.__getitem__)
    return otherwise if 2 * counts[delimiter] < len(bare) else delimiter


def is_missing(cell: str) -> bool:
    """As people, spreadsheets, pandas, R and databases write a gap."""
    return cell.casefold() in ("", "-", "?", "na", "n/a", "#n/a", "nan", "null")


def plain_number(text: str) -> str | None:
    """`007` and `7.0` as `7`: spreadsheets drop the zeros, and pandas adds the decimal. None for other text."""
    number = re.fullmatch(r"0*(\d+)(\.0)?", text)
    return number[1] if number else None


def looks_like_path(cell: str) -> bool:
    """A row that has such a cell is a mistyped entry, and not a title."""
    return re.search(r"\w\.[^\W\d]\w{1,3}$|[^\W\d][/\\]\w", cell) is not None


def column_name(cell: str) -> str:
    """`Black Hair`, `black-hair` and `BLACK_HAIR` are one name."""
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", cell).casefold()).strip("_")
