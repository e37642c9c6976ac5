"""The text towers of open_clip."""

import math
from collections.abc import Sequence

import open_clip
import torch
from torch import Tensor, nn

from facedist.backbones.clip_towers import TEXT, load_weights, model_card
from facedist.backbones.contract import blaming
from facedist.config.schema import Model
from facedist.errors import ConfigError

_UNUSED_IMAGE_TOWER = {"image_size": 1, "patch_size": 1, "width": 8, "head_width": 8, "layers": 1}
# Any other entry of a model's card changes the tokenizer, the attention or the token that is pooled.
_PLAIN = {"context_length", "vocab_size", "width", "heads", "layers", "mlp_ratio", "ls_init_value"}


class TextTower(nn.Module):
    """CLIP's own kind: causal, pooled at the last token, and with the tokenizer that ships in open_clip."""

    def __init__(self, settings: Model) -> None:
        super().__init__()
        name = settings.backbone.removeprefix("open_clip:")
        card = model_card(name, TEXT)
        if other := settings.args.keys() - (_PLAIN - {"vocab_size"}):
            raise ConfigError(f"text.args.{min(other)} is not one of {', '.join(sorted(_PLAIN - {'vocab_size'}))}.")
        if settings.args and settings.pretrained in open_clip.list_pretrained_tags_by_model(name):
            raise ConfigError(  # other heads or fewer layers would load without a word
                f"text.args would alter the tower that the {settings.pretrained} weights were trained in. "
                "Remove them, or set text.pretrained=false."
            )
        if card["text_cfg"].keys() - _PLAIN:
            raise ConfigError(
                f"text.model: {name} has another tokenizer or attention than CLIP's. Set text.model=clip_vit_b32."
            )
        quick_gelu, text = card.get("quick_gelu", False), card["text_cfg"] | settings.args
        with blaming(f"open_clip cannot build the text tower of {name}", "Check text.args."):
            pair = open_clip.CustomTextCLIP(card["embed_dim"], _UNUSED_IMAGE_TOWER, text, quick_gelu=quick_gelu)
        pair.visual = nn.Identity()
        if settings.pretrained:
            load_weights(pair, TEXT, name, settings.pretrained, quick_gelu)
        self.network, self.tokenizer = pair.text, open_clip.SimpleTokenizer()
        self.width: int = card["embed_dim"]
        self.room: int = pair.text.context_length - 2  # for a caption, between the marks of its start and end
        self.scale = math.exp(pair.logit_scale.item())  # of the logits, as it was trained with its image tower

    def forward(self, tokens: Tensor) -> Tensor:
        return self.network(tokens).float()

    def pad(self, captions: Sequence[Sequence[int]]) -> Tensor:
        """Only to the longest of them: no token sees what follows it."""
        start, end, longest = self.tokenizer.sot_token_id, self.tokenizer.eot_token_id, max(map(len, captions))
        return torch.tensor([[start, *tokens, end, *[0] * (longest - len(tokens))] for tokens in captions])

    def undecayed(self) -> set[str]:
        """With the words' vectors, most of which no caption uses and only decay would move."""
        return {name for name, weight in self.named_parameters() if weight.ndim <= 1 or "embedding" in name}

    def depths(self) -> dict[str, int]:
        """As the embedder's."""
        blocks = self.network.transformer.resblocks
        found = {id(weight): len(blocks) - place for place, block in enumerate(blocks) for weight in block.parameters()}
        return {
            name: found.get(id(weight), len(blocks) + 1 if "embedding" in name else 0)
            for name, weight in self.named_parameters()
        }
