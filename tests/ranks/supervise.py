"""supervise.py CASES.json OUT: cases of three kinds, each a list of its kind and its arguments.

`steps` is take_steps.py's, `poison` poison.py's, and `run` runs.py's. A run leaves no file of pretrained weights.
"""

import json
import sys
from functools import cache
from pathlib import Path

import open_clip
import poison
import runs
import take_steps
import torch

from facedist.backbones import clip_text
from facedist.distributed import join_world
from facedist.heads.contrastive import ImageSide
from facedist.training import text

text.CACHED_CAPTIONS = 16  # so that it fills
open_clip.SimpleTokenizer = cache(open_clip.SimpleTokenizer)  # which takes longer than a case
encoded, pad = [], clip_text.TextTower.pad
clip_text.TextTower.pad = lambda tower, captions: (encoded.append(captions), pad(tower, captions))[1]
features, project = [], ImageSide.__call__
ImageSide.__call__ = lambda side, own: (features.append(own.detach().clone()), project(side, own))[1]

with join_world() as world:
    results = {}
    for name, (kind, *arguments) in json.loads(Path(sys.argv[1]).read_text()).items():
        encoded.clear()
        features.clear()
        if kind == "steps":
            results[name] = take_steps.train(arguments, world) | {"encoded": list(encoded), "features": list(features)}
        elif kind == "poison":
            results[name] = poison.train(arguments[0], "tiny", arguments[1:], world)
        else:
            runs.train(arguments[0], arguments[1:], world)
            for weights in (each for each in arguments if each.startswith("text.pretrained=")):
                Path(weights.partition("=")[2]).unlink(missing_ok=True)
    torch.save(results, Path(sys.argv[2], f"{world.rank}.pt"))
