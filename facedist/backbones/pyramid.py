"""What FLatten, DAT, SMT, BiFormer and CMT share: four stages, each half as high and twice as wide as the last."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from facedist.backbones.contract import Rate, Width
from facedist.config.section import Section

PerStage = Annotated[list[Annotated[int, Field(ge=1, le=1024)]], Field(min_length=4, max_length=4)]


@dataclass(frozen=True)
class StageShape:
    number: int  # from 0
    side: int
    width: int
    num_heads: int


class Design(Section):
    """A family's `model.args`, named as in timm's Swin, and the parts that it builds from them."""

    embed_dim: Width
    depths: PerStage
    num_heads: PerStage
    drop_path_rate: Rate
    drop_rate: Rate = 0

    @abstractmethod
    def entry(self, stage: StageShape) -> nn.Module:
        """From the image, or the map of the stage before."""

    @abstractmethod
    def block(self, stage: StageShape, number: int, drop_path: float) -> nn.Module: ...

    def shared_table(self, stage: StageShape) -> nn.Parameter | None:
        """A second argument for each of the stage's blocks."""
        return None

    def end(self, width: int) -> nn.Module:
        return nn.LayerNorm(width)

    def initialise(self, layer: nn.Module) -> None:
        if isinstance(layer, nn.Linear):
            nn.init.normal_(layer.weight, std=0.02)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


class _Stage(nn.Module):
    def __init__(self, design: Design, shape: StageShape, drop_paths: list[float]) -> None:
        super().__init__()
        self.entry = design.entry(shape)
        self.shared_table = design.shared_table(shape)
        self.blocks = nn.ModuleList(design.block(shape, number, rate) for number, rate in enumerate(drop_paths))

    def forward(self, x: Tensor, recompute: bool) -> Tensor:
        x, shared = self.entry(x), () if self.shared_table is None else (self.shared_table,)
        for block in self.blocks:
            x = checkpoint(block, x, *shared, use_reentrant=False) if recompute else block(x, *shared)
        return x


class Pyramid(nn.Module):
    """Images, [n, 3, size, size], to the last map's mean, or to all of it if `flatten`."""

    def __init__(self, design: Design, size: int, *, flatten: bool = False) -> None:
        super().__init__()
        self.stages = nn.ModuleList()
        total = sum(design.depths)
        rates = (design.drop_path_rate * number / (total - 1) for number in range(total))
        for number, (depth, num_heads) in enumerate(zip(design.depths, design.num_heads, strict=True)):
            shape = StageShape(number, math.ceil(size / (4 << number)), design.embed_dim << number, num_heads)
            if shape.width % num_heads:
                raise ValueError(f"{num_heads} heads do not divide the {shape.width} channels of stage {number + 1}")
            self.stages.append(_Stage(design, shape, [next(rates) for _ in range(depth)]))
        self.end = design.end(shape.width)
        self.dropout = nn.Dropout(design.drop_rate)
        self._flatten, self._recompute = flatten, False
        self.apply(design.initialise)

    def set_grad_checkpointing(self) -> None:
        self._recompute = True

    def no_weight_decay(self) -> set[str]:
        return {name for name, _ in self.named_parameters() if name.endswith("_table")}

    def layer_groups(self) -> list[tuple[str, list[nn.Module | nn.Parameter]]]:
        """The stem, then each block. What leads into a stage goes with its first block."""
        groups: list[tuple[str, list[nn.Module | nn.Parameter]]] = []
        for stage in self.stages:
            assert isinstance(stage, _Stage)
            table = [] if stage.shared_table is None else [stage.shared_table]
            if groups:
                groups.append(("block", [stage.entry, *table, stage.blocks[0]]))
            else:
                groups += [("stem", [stage.entry]), ("block", [*table, stage.blocks[0]])]
            groups += [("block", [block]) for block in list(stage.blocks)[1:]]
        return groups

    def forward(self, images: Tensor) -> Tensor:
        x = images.permute(0, 2, 3, 1)
        for stage in self.stages:
            x = stage(x, self._recompute)
        x = self.end(x)
        return self.dropout(x.flatten(1) if self._flatten else x.mean((1, 2)))
