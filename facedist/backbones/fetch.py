"""`python -m facedist.backbones.fetch` builds each [side, model] on its standard input, which fills the hub's cache."""

import json
import sys

from facedist.backbones.embedder import Embedder
from facedist.config.schema import Model
from facedist.errors import FacedistError
from facedist.terminal import say


def _build(side: str, model: Model) -> None:
    if side == "image":
        Embedder(model)
        return
    from facedist.backbones.clip_text import TextTower

    TextTower(model)


if __name__ == "__main__":
    failed = False
    for side, settings in json.load(sys.stdin):
        try:
            _build(side, Model(**settings))
        except FacedistError as error:
            say(f"warning: {error}")
            failed = True
    sys.exit(failed)
