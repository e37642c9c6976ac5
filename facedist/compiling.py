"""The one way in which facedist calls `torch.compile`."""

from collections.abc import Callable
from typing import Any, cast

import torch


def compile_if[Function: Callable[..., Any]](enabled: bool, function: Function, **options: int) -> Function:
    """No shape changes during a run, so each is compiled as a constant. `options` are Inductor's."""
    return cast(Function, torch.compile(function, dynamic=False, options=dict(options))) if enabled else function
