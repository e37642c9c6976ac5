"""train_cases.py CASES.json OUT: whole runs, one after another. Before each, save what this rank would begin with."""

import json
import sys
from pathlib import Path

import torch

from facedist.checkpoint.store import find_checkpoint, list_checkpoints
from facedist.config.loader import load_config
from facedist.distributed import join_world
from facedist.training.preemption import StopRequest
from facedist.training.resume import Resume
from facedist.training.run import plan_for, prepare, train_in


def beginning(config, world):
    resume = Resume(*find_checkpoint(config.run_dir)) if list_checkpoints(config.run_dir) else None
    task, batches = prepare(plan_for(world, config), world, resume)
    return {
        "embedder": {name: tensor.to("cpu", copy=True) for name, tensor in task.embedder.state_dict().items()},
        "pieces": [(name, piece.start, piece.rows.to("cpu", copy=True)) for name, piece in task.state().items()],
        "batches": [[tensor.cpu() for tensor in batch.tensors] for batch in batches],
    }


with join_world() as world:
    results, stop = {}, StopRequest()
    for name, (recipe, *overrides) in json.loads(Path(sys.argv[1]).read_text()).items():
        config = load_config(recipe, overrides)
        results[name] = beginning(config, world)
        assert train_in(world, config, stop) == 0
    torch.save(results, Path(sys.argv[2], f"{world.rank}.pt"))
