"""The contrastive loss between a global batch and its captions."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from facedist.backbones.clip_text import TextTower
from facedist.checkpoint.state import Piece, State, read_state
from facedist.data.attributes import Codes
from facedist.data.captions import CaptionTokens
from facedist.distributed import World, all_gather
from facedist.heads.contrastive import FRESH_SCALE, ImageSide, contrastive_loss
from facedist.seeding import derive_seed
from facedist.shards.record import UNLABELLED
from facedist.training.caption_features import CaptionCache, CaptionEncoder
from facedist.training.objective import Objective
from facedist.training.plan import Plan, shares_text_space, text_model
from facedist.training.resume import Resume

CACHED_CAPTIONS = 1 << 14


class TextSupervision(Objective):
    """Every rank finds the whole loss in the first pass, and its gradient for each vector. Each pass then hands its
    own vectors their gradient. So the later passes' features are needed ahead, from `preview` (Gao et al., 2021).
    """

    _gradients: Tensor  # of the loss, for this rank's images: [passes, n, width]

    def __init__(self, plan: Plan, width: int, world: World, resume: Resume | None) -> None:
        config, settings, model = plan.config, plan.config.text, text_model(plan.config)
        assert plan.captions
        torch.manual_seed(derive_seed(config.seed, "text"))
        self.tower = tower = TextTower(model.without_weights() if resume else model).to(world.device)
        tower.requires_grad_(settings.train)
        if config.engine.recompute_activations and settings.train:
            tower.network.set_grad_checkpointing()
        paired = shares_text_space(config) and width == tower.width
        self._images = ImageSide(
            tower.scale if paired else FRESH_SCALE, None if paired else (width, tower.width), world.device
        )
        super().__init__("text", settings.share, settings.lr, self._images.weights, ["text_scale", "captions"])
        self._world, self._tokens = world, CaptionTokens(plan.captions, tower.tokenizer.encode, tower.room)
        self.encoder = CaptionEncoder(tower, world, config.engine.precision == "bf16", self._send)
        capacity = min(plan.captions.most, max(CACHED_CAPTIONS, config.global_batch_size))
        self._cache = None if settings.train else CaptionCache(self.encoder, capacity, tower, world, self._send)
        if resume:  # before ZeRO takes its own copy of the weights
            read_state(resume.checkpoint, resume.record.world_size, self._tower_state())
        if self._tokens.may_shorten:
            world.say(f"A caption of over {tower.room} tokens loses its last phrases. text.attributes orders them.")

    def begin_step(self, codes: Codes, intact: NDArray[np.bool_], step: int) -> None:
        by_rank = codes.swapaxes(0, 1).reshape(-1, codes.shape[-1])  # as they will be gathered
        self._captions, targets = self._tokens.distinct(by_rank)
        self._targets, self._intact = self._send(targets), self._send(intact[..., None])
        self._previews: list[Tensor] = []

    def preview(self, features: Tensor) -> None:
        """Of each pass after the first, in order."""
        self._previews.append(self._images(features))

    def own_part(self, features: Tensor, micro_step: int) -> Tensor:
        images = self._images(features)
        if micro_step:
            return (images * self._gradients[micro_step]).sum()
        own, captions = (None, self._cache(self._captions)) if self._cache else self.encoder(self._captions)
        for_images, for_captions = self._differentiate(torch.stack([images.detach(), *self._previews]), captions)
        self._gradients = for_images.chunk(self._world.size)[self._world.rank]
        part = (images * self._gradients[0]).sum()
        return part if own is None else part + (own * for_captions.chunk(self._world.size)[self._world.rank]).sum()

    def _differentiate(self, own_images: Tensor, captions: Tensor) -> tuple[Tensor, ...]:
        """The loss's gradients for all ranks' images and captions."""
        # Only its own rank knows that an image was replaced. The others see a vector of zeros.
        images = all_gather(own_images * self._intact).requires_grad_()
        targets = self._targets.masked_fill(~images.any(2).flatten(), UNLABELLED)
        loss = contrastive_loss(images.flatten(0, 1), captions.requires_grad_(), targets)
        self._loss = loss.detach()
        return torch.autograd.grad(loss, [images, captions])

    def tally(self) -> Tensor:
        sums = torch.stack([self._loss, self._images.scale.detach(), torch.full_like(self._loss, len(self._captions))])
        counts = self._send(torch.tensor([float(bool(self._captions)), 1, 1]))
        return torch.stack([sums, counts]) * self._world.is_main

    def end_step(self, factor: float) -> None:
        if self._captions:
            self._update(factor)
            self._images.clamp()

    def state(self) -> State:
        own = {f"text/{name}": Piece(weight.detach(), shared=True) for name, weight in self.weights.items()}
        return super().state() | own | self._tower_state() | (self._cache.state() if self._cache else {})

    def _tower_state(self) -> State:
        return {f"text/{name}": Piece(weight, shared=True) for name, weight in self.tower.state_dict().items()}
