"""A listener's own songs, from a table."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from facedist.apps.mood.prose_table import read_prose_table
from facedist.errors import DataError
from facedist.tables import is_missing
from facedist.terminal import printable, say

_MAX_TABLE_BYTES = 512 << 20
_MAX_LYRICS_LETTERS = 1_000_000
_MAX_NAME_LETTERS = 4096
_SONGS_NAMED = 5
_COLUMNS = {
    "title": ("title", "song_title", "song_name", "track_name", "song", "track", "name", "曲名", "タイトル"),
    "lyrics": ("lyrics", "lyric", "song_lyrics", "text", "歌詞"),
    "artist": ("artist", "artist_name", "artists", "singer", "アーティスト", "歌手"),
    "file": ("file", "file_path", "filepath", "file_name", "filename", "path", "location", "ファイル"),
}


@dataclass(frozen=True, eq=False)
class Song:
    line: int
    title: str
    lyrics: str
    artist: str = ""
    file: str = ""  # as the table has it

    @property
    def name(self) -> str:
        return f"{self.artist} - {self.title}" if self.artist else self.title


def read_songs(path: Path) -> list[Song]:
    """In the table's order. A row that is repeated counts once, and songs without lyrics are named and left out."""
    songs: dict[tuple[str, ...], Song] = {}
    wordless = []
    for line, cells in read_prose_table(path, _COLUMNS, required=("title", "lyrics"), max_bytes=_MAX_TABLE_BYTES):
        for column, cell in cells.items():
            if len(cell) > (limit := _MAX_LYRICS_LETTERS if column == "lyrics" else _MAX_NAME_LETTERS):
                raise DataError(
                    f"{path}, line {line}: the {column} cell is longer than the limit of {limit:,} letters."
                )
        title, artist, lyrics = (_tidy(cells[column]) for column in ("title", "artist", "lyrics"))
        song = Song(line, title, lyrics, artist, cells["file"])
        if not any(map(str.isalnum, lyrics)) or (len(lyrics) < 20 and _is_placeholder(lyrics)):
            wordless.append(song)
        elif not title:
            raise DataError(f"{path}, line {line}: the song has no title. Give it one.")
        else:
            songs.setdefault((title, artist, song.file, lyrics), song)
    if not songs:
        raise DataError(f"{path} has no song with lyrics. Put each song's words in the column lyrics.")
    if wordless:
        say(f"Left out {len(wordless):,} song(s) with no lyrics: {name_some(wordless)}.")
    return list(songs.values())


def name_some(songs: Sequence[Song]) -> str:
    named = ", ".join(f"{printable(song.title)} (line {song.line})" for song in songs[:_SONGS_NAMED])
    return named + f" and {len(songs) - _SONGS_NAMED:,} more" * (len(songs) > _SONGS_NAMED)


def _is_placeholder(lyrics: str) -> bool:
    word = re.sub(r"^\W+|\W+$", "", lyrics).casefold()
    return is_missing(word) or word in ("instrumental", "none")


def _tidy(cell: str) -> str:
    """The same text from any editor: on one line, with single spaces and composed accents."""
    return unicodedata.normalize("NFC", " ".join(cell.split()))
