"""The fields with which every result says what was scored, and on what."""

from typing import Any, Protocol

from facedist.inference.model import FaceModel
from facedist.terminal import printable


class _AnyBenchmark(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def digest(self) -> str: ...
    @property
    def protocol(self) -> str: ...


def what_was_scored(model: FaceModel, benchmark: _AnyBenchmark) -> dict[str, Any]:
    return {
        "model": printable(model.name),
        "model_digest": model.digest,
        "parameters": model.parameters,
        "gflops": model.gflops,
        "benchmark": printable(benchmark.name),
        "benchmark_digest": benchmark.digest,
        "protocol": benchmark.protocol,
    }
