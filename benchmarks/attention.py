"""FLatten against timm's Swin in inference, by image size and by window size, as in the thesis.

Both have Swin-T's depths, tokens 24 wide and the same windows; FLatten's attention is linear in all four stages. They
take one image at a time in fp32: 100 after 10 to warm up, or on a CPU 10 after 2.
"""

import statistics
from functools import cache, partial

import torch
from inputs import Setup
from matplotlib.figure import Figure
from measuring import take_turns
from table import print_ratio

from facedist.backbones.embedder import Embedder
from facedist.config.schema import Model

_WIDTH, _WINDOW = 24, 8


def flatten(setup: Setup) -> None:
    sizes, windows = ((32, 64), (4, 8)) if setup.quick else ((128, 256, 512, 1024), (4, 8, 16, 32))
    size = sizes[2 if setup.on_gpu and not setup.quick else 1]
    timed = cache(partial(_time, setup))  # the panels share a point
    panels = {
        f"Image size, with windows of {_WINDOW}": {side: timed(side, _WINDOW) for side in sizes},
        f"Window size, with images of {size}": {window: timed(size, window) for window in windows},
    }
    figure = Figure(figsize=(8, 3), layout="constrained")
    for axes, (label, points) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for name in ("Swin", "FLatten"):
            rounds = [[1000 * seconds for seconds in point[name]] for point in points.values()]
            axes.plot(list(points), list(map(statistics.median, rounds)), marker="o", label=name)
            axes.fill_between(list(points), list(map(min, rounds)), list(map(max, rounds)), alpha=0.2)
        axes.set(xlabel=label, ylabel="ms for an image", xscale="log", ylim=0)
        axes.set_xticks(list(points), map(str, points))
        axes.minorticks_off()
        axes.legend()
    figure.savefig((setup.plots or setup.scratch) / "flatten-swin.png", dpi=100)


@torch.no_grad()
def _time(setup: Setup, size: int, window: int) -> dict[str, list[float]]:
    networks = {
        "Swin": ("swin_t", {"window_size": window}),
        "FLatten": ("flatten_swin_t", {"linear_window_size": window, "linear_stages": 4}),
    }
    image = torch.randn(1, size, size, 3, device=setup.world.device).permute(0, 3, 1, 2)
    sides = {}
    for name, (backbone, args) in networks.items():
        embedder = Embedder(Model(backbone=backbone, input_size=size, args={"embed_dim": _WIDTH, **args}))
        sides[name] = partial(embedder.backbone.to(image.device).eval(), image)
    repeats, warmup = (20, 10) if setup.on_gpu else (2, 2)
    seconds = take_turns(sides, rounds=1 if setup.quick else 5, repeats=repeats, warmup=warmup)
    print_ratio(f"FLatten at {size:,} pixels, windows of {window}", "timm's Swin", seconds["Swin"], seconds["FLatten"])
    return seconds
