"""How figures look, and their files. Draw and encode them inside `style`."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import matplotlib.style
from matplotlib import font_manager
from matplotlib.figure import Figure

from facedist.terminal import say

INK = "#50555b"
SMALL = 8  # points
_STYLE = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.titley": 1.01,  # left to itself, it lays out every tick again
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": INK,
    "axes.linewidth": 0.6,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.xmargin": 0.02,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-4, 6),
    "grid.color": "#e6e8ea",
    "grid.linewidth": 0.6,
    "xtick.labelsize": SMALL,
    "ytick.labelsize": SMALL,
    "legend.fontsize": SMALL,
    "legend.frameon": False,
    "legend.columnspacing": 1.4,
    "lines.linewidth": 1.4,
    "lines.markersize": 3,
    "savefig.dpi": 300,
    "pdf.fonttype": 42,  # publishers refuse Type 3
    "svg.fonttype": "none",  # the reader's browser has fonts for the reader's language
    "svg.hashsalt": "facedist",
}
_NO_DATE = {"svg": {"Date": None, "Creator": None}, "pdf": {"CreationDate": None}, "png": {}}


@contextmanager
def style(text: str, *, for_files: bool) -> Iterator[None]:
    """Whatever the user's matplotlibrc says, and with fonts for the letters of `text`."""
    families, missing = _fonts_for(text)
    if missing and for_files:
        say(f"No font here has {''.join(sorted(missing)[:5])}, so the figures' files show boxes. The page does not.")
    settings: Any = {**_STYLE, "font.family": [*families, "sans-serif"]}
    with matplotlib.style.context(["default", settings]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        yield


def _fonts_for(text: str) -> tuple[list[str], set[str]]:
    def lacking(path: str, letters: set[str]) -> set[str]:
        known = font_manager.get_font(path).get_charmap()
        return {letter for letter in letters if ord(letter) not in known}

    families = ["DejaVu Sans"]
    missing = lacking(font_manager.findfont("DejaVu Sans"), set(text))
    for path in sorted(font_manager.findSystemFonts()) if missing else ():
        with suppress(RuntimeError, OSError):  # a font that matplotlib cannot draw
            if missing and (left := lacking(path, missing)) != missing:
                font_manager.fontManager.addfont(path)
                families.append(font_manager.get_font(path).family_name)
                missing = left
    return families, missing


def encode(figure: Figure, kind: str) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format=kind, metadata=_NO_DATE[kind])
    return file.getvalue()
