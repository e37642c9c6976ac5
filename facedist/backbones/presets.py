"""The backbones that have a name of their own. Checkpoints store that name, so its meaning never changes."""

from dataclasses import dataclass, field

from facedist.config.schema import Model
from facedist.config.section import Scalar
from facedist.errors import ConfigError, suggest

_LIBRARIES = ("timm", "open_clip")


@dataclass(frozen=True)
class Preset:
    input_size: int = 224
    size_multiple: int = 1
    library_name: str | None = None  # none for a network that is written here
    args: dict[str, Scalar] = field(default_factory=dict)
    weights: bool | str = True  # what `pretrained: true` stands for; timm's tag is part of its name
    smallest_size: int = 1


PRESETS = {
    "flatten_swin_t": Preset(224, 16),  # the last merge pads an odd side, as in timm's Swin
    "dat_t": Preset(224, 32),
    **{f"smt_{size}": Preset(224, 4) for size in "tb"},
    **{f"biformer_{size}": Preset(224) for size in "tsb"},
    **{f"cmt_{size}": Preset(224, 32) for size in ("ti", "b")},
    **{f"iresnet{depth}": Preset(112) for depth in (18, 34, 50, 100, 200)},
    "deepface": Preset(152, smallest_size=71),  # at which L6 has one position
    "resnet50": Preset(224, 1, "timm:resnet50.a1_in1k"),
    "swin_t": Preset(224, 4, "timm:swin_tiny_patch4_window7_224.ms_in1k"),
    "swin_b": Preset(224, 4, "timm:swin_base_patch4_window7_224.ms_in22k_ft_in1k"),
    "clip_vit_b32": Preset(224, 32, "open_clip:ViT-B-32", weights="laion2b_s34b_b79k"),
    "clip_vit_b16": Preset(224, 16, "open_clip:ViT-B-16", weights="laion2b_s34b_b88k"),
    "vit_ti8": Preset(112, 8, "timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k", {"patch_size": 8}),
}


def check_backbone(settings: Model) -> None:
    """What can be told without torch, and so before a job is queued."""
    name, size = settings.backbone, settings.input_size
    dropping = next((key for key in ("patch_drop_rate", "patch_dropout") if settings.args.get(key)), None)
    if dropping and settings.pool == "flatten":
        raise ConfigError(f"model.args.{dropping} drops tokens, and model.pool: flatten needs all. Remove one of them.")
    if not (preset := PRESETS.get(name)):
        library, _, model = name.partition(":")
        if not (library in _LIBRARIES and model):
            options = " or ".join(f"{known}:{model or library}" for known in _LIBRARIES)
            raise ConfigError(
                f"model.backbone is {name!r}.{suggest(name.lower(), PRESETS)} Start it with its library ({options}), "
                f"or use one of {', '.join(PRESETS)}."
            )
    elif settings.pretrained and not preset.library_name:
        raise ConfigError(
            f"model.pretrained: {name} has no published weights here. Set it to false, and use init_from for a run's."
        )
    elif size and size < preset.smallest_size:
        raise ConfigError(
            f"{name} cannot take model.input_size {size}. Use {preset.smallest_size} or more; "
            f"its own size is {preset.input_size}."
        )
    elif size and "patch_size" not in settings.args and (rest := size % (multiple := preset.size_multiple)):
        near = " or ".join(str(other) for other in (size - rest, size - rest + multiple) if other)
        raise ConfigError(
            f"{name} cannot take model.input_size {size}. Use a multiple of {multiple}, such as {near}; "
            f"its own size is {preset.input_size}."
        )


def resolve(settings: Model) -> Model:
    """`settings` with a preset's name, arguments, size and weights filled in. The user's own win."""
    if not (preset := PRESETS.get(settings.backbone)):
        return settings
    filled = {
        "backbone": preset.library_name or settings.backbone,
        "args": preset.args | settings.args,
        "input_size": settings.input_size or preset.input_size,
        "pretrained": preset.weights if settings.pretrained is True else settings.pretrained,
    }
    return settings.model_copy(update=filled)
