"""What a rank does differently on a GPU and on a CPU."""

import ctypes
import platform
import resource

import torch

from facedist.config.schema import Config
from facedist.distributed import World
from facedist.precision import has_bf16

_MAX_DEFAULT_WORKERS = 6


def fit_to_hardware(world: World, config: Config) -> Config:
    """Set up the process for its hardware, and decide what the recipe leaves to that. All ranks must call it."""
    config = config.model_copy(deep=True)
    on_gpu = world.device.type == "cuda"
    all_have_bf16 = all(world.exchange(has_bf16(world.device)))  # a cluster's machines may differ
    if config.engine.precision is None:
        config.engine.precision = "bf16" if all_have_bf16 else "fp32"
    if config.engine.compile is None:
        config.engine.compile = on_gpu
    if config.data.workers is None:
        # On a CPU the network needs every core, and decoding takes a sliver of the step.
        config.data.workers = max(1, min(_MAX_DEFAULT_WORKERS, world.cores - 1)) if on_gpu else 0
    if on_gpu:
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = False  # so that fp32 means fp32; under bf16 it changes nothing
    else:
        _keep_freed_memory()
    return config


def peak_memory(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024.0


def _keep_freed_memory() -> None:
    """By default glibc gives each large tensor back to the kernel, and the next step faults every page in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # malloc.h
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, -1)
