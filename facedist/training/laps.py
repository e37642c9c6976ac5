"""Where a step's time goes."""

import time
from itertools import pairwise
from typing import Any, Literal, get_args

import torch
from torch import Tensor

Part = Literal["data", "backbone", "head", "communication"]
PARTS: tuple[Part, ...] = get_args(Part)


class Laps:
    """A stopwatch that does nothing until it is started. On a GPU its marks are events, so it adds no wait."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._marks: list[tuple[Part, Any]] = []

    def start(self) -> None:
        self._marks = [("data", self._now())]

    def end(self, part: Part) -> None:
        """The time since the last mark went to `part`."""
        if self._marks:
            self._marks.append((part, self._now()))

    def between(self, earlier: Part, tensor: Tensor, later: Part) -> Tensor:
        """`earlier` has just made `tensor`, for `later`. In the backward pass they change places."""
        if self._marks:
            self.end(earlier)
            tensor.register_hook(lambda _: self.end(later))
        return tensor

    def stop(self) -> dict[Part, float]:
        """Each part's seconds since `start`."""
        if self._on_gpu:
            torch.cuda.synchronize()
        seconds = dict.fromkeys(PARTS, 0.0)
        for (_, before), (part, after) in pairwise(self._marks):
            seconds[part] += before.elapsed_time(after) / 1000 if self._on_gpu else after - before
        self._marks = []
        return seconds

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event
