"""A model's expression head, as checkpoints, exports and ONNX files hold it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel, Field

from facedist.checkpoint.store import CheckpointRecord, state_name, verify
from facedist.errors import CheckpointError
from facedist.inference.network import Network
from facedist.shards.expressions import Framing, expression_attribute

if TYPE_CHECKING:
    from torch import Tensor


class ExpressionRecord(BaseModel):
    labels: list[str] = Field(min_length=2)  # of the logits, as the training set spelt them
    framing: Framing


@dataclass(frozen=True)
class ExpressionHead:
    record: ExpressionRecord
    network: Network  # from crops to logits
    weights: "dict[str, Tensor] | None" = None  # of the linear layer, unless the network is an ONNX file


def head_in_checkpoint(checkpoint: Path, record: CheckpointRecord, embedding: Network) -> ExpressionHead | None:
    if not record.config.attributes.tasks:
        return None
    from safetensors import safe_open

    verify(checkpoint, [state_name(0)])
    with safe_open(checkpoint / state_name(0), "pt") as file:
        values = {
            key.removeprefix("attributes/").removesuffix("/values@0"): json.loads(bytes(file.get_tensor(key).tolist()))
            for key in file.keys()  # noqa: SIM118
            if key.startswith("attributes/") and key.endswith("/values@0")
        }
        if (name := expression_attribute(values)) is None:
            return None
        weights = {part: file.get_tensor(f"attributes/{name}/{part}@0") for part in ("weight", "bias")}
    described = ExpressionRecord(labels=list(map(str, values[name])), framing=record.framing or Framing())
    return head_on(embedding, described, weights, checkpoint)


def head_on(embedding: Network, record: ExpressionRecord, weights: "dict[str, Tensor]", path: Path) -> ExpressionHead:
    """It takes the place of the neck, and shares the backbone of `embedding`."""
    from torch import nn

    from facedist.backbones.embedder import Embedder
    from facedist.inference.torch_network import TorchNetwork

    assert isinstance(embedding, TorchNetwork) and isinstance(embedding.module, Embedder)
    embedder = embedding.module
    linear = nn.Linear(embedder.projection.in_features, len(record.labels), device=embedder.projection.weight.device)
    try:
        linear.load_state_dict(weights)
    except RuntimeError:
        raise CheckpointError(f"the expression head of {path} does not fit its backbone or its labels.") from None
    module = nn.Sequential(embedder.preprocess, embedder.backbone, linear).eval()
    return ExpressionHead(record, TorchNetwork(module, embedding.image_size, len(record.labels)), weights)
