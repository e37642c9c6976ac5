"""The head that learns identities, from a recipe's settings."""

import torch

from facedist.checkpoint.state import Piece, State
from facedist.config.schema import CenterOptimizer, Config, Head
from facedist.distributed import World
from facedist.heads.centers import Centers, class_range, sampled_count
from facedist.heads.margins import AdaFace, CombinedMargin, Margin
from facedist.heads.partial_fc import PartialFC
from facedist.heads.row_optimizers import RowAdamW, RowOptimizer, RowSGD


def build_head(config: Config, num_classes: int, world: World) -> PartialFC:
    compiled = bool(config.engine.compile)
    centers = Centers(
        class_range(num_classes, world.rank, world.size),
        config.model.embedding_size,
        _row_optimizer(config.head.optimizer),
        num_sampled=sampled_counts(config, num_classes, world.size)[world.rank],
        seed=config.seed,
        device=world.device,
        dtype=torch.bfloat16 if config.engine.precision == "bf16" else torch.float32,
        compiled=compiled,
    )
    return PartialFC(centers, _margin(config.head).to(world.device), config.head.scale, compiled)


def head_state(head: PartialFC) -> State:
    rows = {"weight": head.centers.weight, **head.centers.state}
    return {
        **{f"centers/{name}": Piece(tensor, head.centers.classes.start) for name, tensor in rows.items()},
        **{f"margin/{name}": Piece(value.view(1), shared=True) for name, value in head.margin.named_buffers()},
    }


def sampled_counts(config: Config, num_classes: int, world_size: int) -> list[int]:
    """How many centres each rank uses in a step."""
    held = (len(class_range(num_classes, rank, world_size)) for rank in range(world_size))
    return [sampled_count(count, config.head.sample_rate, config.global_batch_size) for count in held]


def _margin(head: Head) -> Margin:
    kind = AdaFace if head.margin == "adaface" else CombinedMargin
    others = {"margin", "scale", "sample_rate", "init_images", "optimizer"}
    return kind(**head.model_dump(exclude=others, exclude_none=True))


def _row_optimizer(settings: CenterOptimizer) -> RowOptimizer:
    if settings.name == "sgd":
        return RowSGD(settings.weight_decay, settings.momentum)
    assert settings.beta2 is not None
    return RowAdamW(settings.weight_decay, settings.momentum, settings.beta2)
