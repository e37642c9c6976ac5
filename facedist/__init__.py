"""Distributed face-recognition training. `load_model` opens a trained model for use."""

import os
from importlib import import_module
from typing import Any

__version__ = "0.1.0"
__all__ = ["ExpressionModel", "FaceModel", "__version__", "load_expression_model", "load_model"]

# Some mirrors of the hub ask for a wait of years, which overflows in its HTTP client. It reads this on import.
if (_wait := os.environ.get("HF_HUB_ETAG_TIMEOUT", "")).isdecimal():
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(_wait), 24 * 3600))


def __getattr__(name: str) -> Any:
    """Late, because every command imports this package, and most need no model."""
    if name not in __all__:
        raise AttributeError(f"module 'facedist' has no attribute {name!r}")
    module = "expression" if "expression" in name.lower() else "model"
    return getattr(import_module(f"facedist.inference.{module}"), name)
