"""runs.py CASES.json OUT: whole runs, one after another, each a recipe and its overrides.

A checkpoint in place of the recipe continues a copy of its run from there.
"""

import json
import shutil
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from facedist.checkpoint.store import list_checkpoints, step_of
from facedist.config.loader import load_config
from facedist.distributed import join_world
from facedist.training import class_means
from facedist.training.preemption import StopRequest
from facedist.training.run import train_in

class_means._CENTERS_PER_BLOCK = 5  # so that a rank has several


def train(recipe, overrides, world):
    source = Path(recipe).parent.parent if Path(recipe).is_dir() else None
    config = load_config(str(source / "config.yaml") if source else recipe, overrides)
    if source and world.is_main:
        shutil.copytree(source, config.run_dir, symlinks=True, ignore=shutil.ignore_patterns("wandb"))
        for checkpoint in list_checkpoints(config.run_dir):
            if step_of(checkpoint) > step_of(Path(recipe)):
                shutil.rmtree(checkpoint)
    dist.barrier()
    assert train_in(world, config, StopRequest()) == 0
    dist.barrier()


if __name__ == "__main__":
    with join_world() as world:
        for recipe, *overrides in json.loads(Path(sys.argv[1]).read_text()).values():
            train(recipe, overrides, world)
        torch.save({}, Path(sys.argv[2], f"{world.rank}.pt"))
