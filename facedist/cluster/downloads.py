"""Pretrained weights, fetched before a job is queued, since compute nodes often have no internet."""

import json
import subprocess
import sys
from collections.abc import Iterable

from facedist.checkpoint.store import list_checkpoints
from facedist.config.schema import Config, Model
from facedist.locations import local_path
from facedist.paths import is_file
from facedist.terminal import say
from facedist.training.plan import text_model


def fetch_weights(configs: Iterable[Config]) -> None:
    """A failure is only told: the job may have another cache, or a way out that this machine lacks."""
    towers = []
    for config in configs:
        if not list_checkpoints(config.run_dir):
            towers += [] if config.init_from else [("image", config.model)]
            towers += [("text", text_model(config))] if config.text.share else []
    distinct = {(side, model.backbone, model.pretrained): model for side, model in towers if _downloads(model)}
    if not distinct:
        return
    say("Fetching the pretrained weights, so that the job needs no internet.")
    wanted = json.dumps([(side, model.model_dump(mode="json")) for (side, *_), model in distinct.items()])
    command = [sys.executable, "-P", "-m", "facedist.backbones.fetch"]
    if subprocess.run(command, input=wanted, text=True, stdout=subprocess.DEVNULL).returncode:
        say("Queueing all the same. The job will try again, and fail if it meets that too.")


def _downloads(model: Model) -> bool:
    weights = model.pretrained
    return weights if isinstance(weights, bool) else not is_file(local_path(weights))
