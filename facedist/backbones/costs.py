"""What each named backbone costs. Building them all takes ten seconds, so the tests do that, and compare."""

from typing import NamedTuple


class Cost(NamedTuple):
    parameters: int  # with the default neck, as an export counts them
    backbone_parameters: int
    gflops: float  # for one image


COSTS = {
    "flatten_swin_t": Cost(28_816_600, 28_423_384, 8.966),
    "dat_t": Cost(27_943_354, 27_550_138, 9.126),
    "smt_t": Cost(11_255_680, 10_993_536, 4.922),
    "smt_b": Cost(31_786_496, 31_524_352, 15.931),
    "biformer_t": Cost(12_891_904, 12_629_760, 4.643),
    "biformer_s": Cost(25_285_376, 25_023_232, 9.404),
    "biformer_b": Cost(56_429_184, 56_035_968, 20.233),
    "cmt_ti": Cost(9_079_906, 8_424_546, 2.58),
    "cmt_b": Cost(44_886_036, 44_230_676, 14.102),
    "iresnet18": Cost(24_024_064, 11_179_008, 5.22),
    "iresnet34": Cost(34_137_792, 21_292_736, 8.919),
    "iresnet50": Cost(43_589_312, 30_744_256, 12.619),
    "iresnet100": Cost(65_154_624, 52_309_568, 24.179),
    "iresnet200": Cost(118_832_384, 105_987_328, 46.838),
    "deepface": Cost(104_510_016, 102_412_864, 1.006),
    "resnet50": Cost(24_556_608, 23_508_032, 8.176),
    "swin_t": Cost(27_912_570, 27_519_354, 8.98),
    "swin_b": Cost(87_267_512, 86_743_224, 30.861),
    "clip_vit_b32": Cost(88_111_360, 87_849_216, 8.233),
    "clip_vit_b16": Cost(86_454_784, 86_192_640, 32.697),
    "vit_ti8": Cost(5_512_128, 5_413_824, 2.29),
}
