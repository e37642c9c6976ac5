"""Time, memory and arithmetic."""

import copy
import time
from collections.abc import Callable
from functools import cache
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from facedist.precision import has_bf16

Work = Callable[[], object]


def seconds_for(work: Work, repeats: int = 1) -> float:
    """For one call, once the device has finished."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    wait()
    return (time.perf_counter() - start) / repeats


def take_turns(sides: dict[str, Work], *, rounds: int, repeats: int, warmup: int) -> dict[str, list[float]]:
    """Each side's seconds in each round. They alternate, so that a change in the machine's speed meets all."""
    for work in sides.values():
        for _ in range(warmup):
            work()
    turns = [[seconds_for(work, repeats) for work in sides.values()] for _ in range(rounds)]
    return {name: list(seconds) for name, seconds in zip(sides, zip(*turns, strict=True), strict=True)}


def working_memory(work: Work, device: torch.device) -> int:
    """The most bytes of tensors that `work` holds at once, beyond those that exist before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


@cache
def matrix_rate(device: torch.device) -> float:
    """FLOP/s in a large square product, in the precision that training takes on this device."""
    side, repeats = (8192, 20) if device.type == "cuda" else (2048, 2)
    dtype = torch.bfloat16 if has_bf16(device) else torch.float32
    left, right = torch.randn(2, side, side, dtype=dtype, device=device)
    return 2 * side**3 / min(seconds_for(lambda: left @ right.T, repeats) for _ in range(5))


def share_of_matrix_rate(flops: float, seconds: float, device: torch.device) -> str:
    return f"{flops / seconds / matrix_rate(device):.0%} of {matrix_rate(device) / 1e12:.3g} TFLOP/s"


def network_flops(network: nn.Module, inputs: Tensor) -> int:
    """In the products and convolutions of a forward and a backward pass."""
    twin = copy.deepcopy(network).to("meta")
    with FlopCounterMode(display=False) as counter:
        twin(inputs.to("meta")).sum().backward()
    return counter.get_total_flops()


def head_flops(batch_size: int, classes: int, size: int) -> int:
    return 3 * 2 * batch_size * classes * size
