"""upset_evaluation.py CASES.json OUT: whole runs, each with a trouble that begins with the evaluation of some steps."""

import json
import signal
import sys
from pathlib import Path

import pytest
import torch

from facedist.config.loader import load_config
from facedist.distributed import join_world
from facedist.errors import DataError
from facedist.training.evaluator import Evaluator
from facedist.training.preemption import StopRequest
from facedist.training.run import train_in

EVALUATE = Evaluator.evaluate


def upset(trouble, steps):
    def evaluate(self, step):
        if step not in steps:
            return EVALUATE(self, step)
        if trouble == "signal" and world.rank == 1:
            signal.raise_signal(signal.SIGTERM)
        with pytest.MonkeyPatch.context() as patch:
            if trouble == "image" and world.rank == 0:
                patch.setattr("facedist.evaluation.pairs.read_image_file", lambda path: path.read_bytes()[:1000])
            return EVALUATE(self, step)

    return evaluate


with join_world() as world:
    results = {}
    for name, (trouble, steps, (recipe, *overrides)) in json.loads(Path(sys.argv[1]).read_text()).items():
        Evaluator.evaluate = upset(trouble, steps)
        try:
            results[name] = int(train_in(world, load_config(recipe, overrides), StopRequest()))
        except DataError as error:
            results[name] = str(error)
    torch.save(results, Path(sys.argv[2], f"{world.rank}.pt"))
