"""The transformers that timm lacks."""

from facedist.backbones import biformer, cmt, dat, flatten, smt
from facedist.backbones.contract import blaming, with_args
from facedist.backbones.pyramid import Design, Pyramid
from facedist.config.schema import Model

DESIGNS: dict[str, Design] = {**flatten.DESIGNS, **dat.DESIGNS, **smt.DESIGNS, **biformer.DESIGNS, **cmt.DESIGNS}


def build(settings: Model, size: int) -> Pyramid:
    design = with_args(DESIGNS[settings.backbone], settings)
    with blaming(f"{settings.backbone} cannot be built", "Check model.input_size and model.args."):
        return Pyramid(design, size, flatten=settings.pool == "flatten")
