"""poison.py CASES.json OUT: the last rank alone meets a value that is not finite in steps 0 and 2, of 4."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

from facedist.config.loader import load_config
from facedist.distributed import join_world
from facedist.training.run import plan_for, prepare


def poison(task, where):
    """Returns what undoes it."""
    embedder = task.embedder

    def spoil_gradient(tensor):
        tensor.register_hook(lambda gradient: gradient * torch.inf)

    def spoil_statistics(*_):
        next(buffer for name, buffer in embedder.named_buffers() if "running_var" in name).data.fill_(torch.inf)

    def spoil_centres():
        weight = task.head.centers.weight
        sound = weight[:, 0].clone()
        weight[:, 0] = torch.inf
        return SimpleNamespace(remove=lambda: weight[:, 0].copy_(sound))

    return {
        "input": lambda: embedder.preprocess.register_forward_hook(lambda _, __, output: output * torch.nan),
        "gradient": lambda: embedder.projection.register_forward_hook(lambda _, __, output: spoil_gradient(output)),
        "centres": spoil_centres,
        "statistics": lambda: embedder.norm.register_forward_hook(spoil_statistics),
    }[where]()


def everything(task):
    tensors = task.embedder.state_dict() | {name: piece.rows for name, piece in task.state().items()}
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items() if "num_batches" not in name}


def train(where, recipe, overrides, world):
    """With no `where`, the two steps are left out."""
    plan = plan_for(world, load_config(recipe, [*overrides, "max_steps=4"]))
    task, batches = prepare(plan, world)
    figures = []
    for step, batch in enumerate(batches):
        if step % 2 == 0 and not where:
            figures.append(None)
            continue
        hook = poison(task, where) if step % 2 == 0 and world.rank == world.size - 1 else None
        figures.append(task.step(batch, step, plan.schedule.rates_at(step)).figures)
        if hook:
            hook.remove()
    return {"figures": figures, "tensors": everything(task)}


if __name__ == "__main__":
    with join_world() as world:
        cases = json.loads(Path(sys.argv[1]).read_text())
        results = {name: train(where, recipe, more, world) for name, (where, recipe, *more) in cases.items()}
        torch.save(results, Path(sys.argv[2], f"{world.rank}.pt"))
