"""Built-in lists of sizes."""

from collections.abc import Callable, Iterable, Mapping
from itertools import product

from shmoo.sizes.size import Size

Points = Iterable[tuple[int, ...]]

# The two grids of nvFuser's TIMM batch-norm benchmarks, as (N, C, H) with W = H.
_TIMM_GRIDS = (
    ((8, 16, 32, 64, 128, 256), (24, 40, 48, 56, 72, 152, 184, 200, 368), (7, 14, 28, 56, 112)),
    ((128, 256, 512, 1024, 2048), (24, 40, 48, 56, 72, 152), (7, 14, 28, 56)),
)
# From 19 KB to 116 MB: one block, a latency-bound exchange, all on chip, and read twice.
_SAMPLE = ((8, 24, 7), (16, 40, 7), (32, 56, 14), (256, 368, 7), (64, 152, 28), (256, 72, 56))

# The batch norms of ResNet-50 and ResNeXt-50 32×4d on 224-pixel images, as (C, H).
_RESNET = [(64, 112), (64, 56), (256, 56), (128, 56), (128, 28), (512, 28)]
_RESNET += [(256, 28), (256, 14), (1024, 14), (512, 14), (512, 7), (2048, 7)]
_RESNEXT = [(64, 112), (128, 56), (256, 56), (256, 28), (512, 28)]
_RESNEXT += [(512, 14), (1024, 14), (1024, 7), (2048, 7)]

# Batch norms of 75 to 206 MB whose rows are whole cache lines, which can run in waves. As (N, C, H).
_WIDE = ((96, 384, 32), (256, 256, 28), (256, 1024, 14), (512, 2048, 7), (128, 256, 56), (256, 512, 28))

# Tokens by model width, from a vision transformer to a large language model.
_HIDDEN = ((25_216, 384), (16_384, 768), (8192, 1024), (2048, 2048), (8192, 4096), (4096, 5120), (2048, 8192))
# Attention scores, with a vision transformer's 197 tokens among them, and two vocabularies.
_SCORES = ((98_304, 128), (75_648, 197), (49_152, 512), (16_384, 2048), (2048, 32_000), (1024, 50_257))

# Group norms of a Stable Diffusion U-Net on 64×64 latents, and of its decoder, as (C, H). All have 32 groups.
_UNET = ((320, 64), (960, 64), (640, 32), (1280, 16), (2560, 8))
_DECODER = ((512, 128), (128, 512))

# Either extent runs from 2 to 64 million, on inputs from a launch's worth to four times the L2 and more.
_EXTENTS = (2, 32, 1024, 32_768, 2**20, 2**26)
_PLAIN_ELEMENTS = range(2**15, 2**27 + 1)


def _square(points: Points, layout: str | None = None) -> list[Size]:
    return [Size(n, c, h, h, layout=layout) for n, c, h in points]


def _batches(batches: Iterable[int], layers: Iterable[tuple[int, int]]) -> list[tuple[int, int, int]]:
    return [(n, c, h) for n, (c, h) in product(batches, layers)]


def _group_norms(layout: str) -> list[Size]:
    points = _batches((2, 16), _UNET) + _batches((1,), _DECODER)
    return [Size(n, c, h, h, op="group_norm", layout=layout, groups=32) for n, c, h in points]


def _transformer() -> list[Size]:
    norms = [Size(n, c, op=op) for op in ("layer_norm", "rms_norm") for n, c in _HIDDEN]
    return norms + [Size(n, c, op="softmax") for n, c in _SCORES]


def _plain(dim: int) -> list[Size]:
    shapes = [(n, c) for n, c in product(_EXTENTS, repeat=2) if n * c in _PLAIN_ELEMENTS]
    others = [Size(4096, 4096, op=op, dims=(dim,)) for op in ("amax", "argmax", "var", "logsumexp")]
    return [Size(n, c, op="sum", dims=(dim,)) for n, c in shapes] + others


def _slow_elsewhere() -> list[Size]:
    return [
        Size(100_000, 32),
        Size(2**20, 128, op="layer_norm"),
        Size(2**20, 16, op="layer_norm"),
        Size(8192, 8192, op="softmax", dims=(0,)),
        # In memory these are the two reductions of a column-major (4096, 8192).
        *(Size(8192, 4096, label="column-major 4096x8192", op="amax", dims=(dim,)) for dim in (0, 1)),
        Size(1, 2**15, op="sum"),
        Size(1, 2**23, op="sum"),
        Size(10**8, 2, op="sum", dims=(0,)),
        Size(8, 320, 64, 64, op="group_norm", groups=32),
    ]


def _calibration() -> list[Size]:
    """Sizes near which the cost model changes its mind, with at least three widths in each family."""
    outer = ((16, 40, 7), (64, 96, 14), (128, 56, 28), (64, 256, 28), (128, 144, 56))
    contiguous = ((16, 32, 28), (32, 48, 56), (64, 80, 56), (64, 96, 64), (128, 32, 56), (96, 160, 56))
    rows = ((8192, 512), (4096, 3072), (16, 40_960), (64, 262_144))
    sums = product(((4, 49_152), (24, 196_608), (96, 786_432), (6144, 48), (49_152, 640)), (0, 1))
    return [
        *_square(outer),
        *_square(contiguous, "contiguous"),
        *(Size(n, c, op="layer_norm") for n, c in rows),
        *(Size(n, c, op="sum", dims=(dim,)) for (n, c), dim in sums),
    ]


def _families(
    contiguous: Points, grouped: Points, rows: Mapping[str, Points], sums: Points, others: Points
) -> list[Size]:
    """`others` are the shapes of the plain reductions that are no sums."""
    plain = [*product(["sum"], sums), *product(("amax", "argmax", "var", "logsumexp"), others)]
    return [
        *_square(contiguous, "contiguous"),
        *(Size(n, c, h, h, op="group_norm", layout="channels_last", groups=32) for n, c, h in grouped),
        *(Size(n, c, op=op) for op, shapes in rows.items() for n, c in shapes),
        *(Size(n, c, op=op, dims=(dim,)) for (op, (n, c)), dim in product(plain, (0, 1))),
    ]


def _irregular() -> list[Size]:
    """Odd images and widths that are no powers of two, on which tiles are ragged and vectors narrow."""
    contiguous = [(16, 24, 112), (24, 40, 73), (48, 72, 56), (40, 88, 48), (56, 120, 28), (96, 144, 28)]
    contiguous += [(24, 192, 35), (48, 288, 19), (64, 384, 17), (80, 480, 14), (96, 672, 14), (160, 728, 10)]
    contiguous += [(192, 768, 8), (72, 960, 7), (48, 1152, 7), (32, 1280, 8)]
    grouped = ((4, 192, 96), (1, 256, 256), (4, 384, 32), (12, 448, 48), (8, 768, 16), (8, 1536, 8))
    rows = {
        "layer_norm": ((12_000, 640), (4096, 1280), (6000, 1536), (3000, 3584)),
        "rms_norm": ((32_768, 896), (4096, 2560), (1500, 7168)),
        "softmax": ((65_536, 77), (36_928, 577), (12_288, 1500), (512, 128_256)),
    }
    sums = [(50_000, 6), (80_000, 10), (5000, 120), (3000, 200), (100_000, 384), (60_000, 720)]
    sums += [(200, 3000), (300, 5000), (9000, 9000), (7000, 11_000), (20, 1_500_000), (12, 2_000_000)]
    return _families(contiguous, grouped, rows, sums, [(6000, 1504), (7500, 2400)])


def _held_out() -> list[Size]:
    """Widths on which no threshold is set, so that they can judge the heuristic."""
    outer = [(12, 20, 10), (24, 36, 14), (160, 44, 80), (48, 58, 28), (20, 88, 20), (48, 112, 56)]
    outer += [(96, 116, 14), (40, 130, 30), (192, 232, 7), (6, 312, 40), (96, 576, 14), (24, 1392, 7)]
    contiguous = [(20, 36, 75), (36, 104, 40), (64, 176, 28), (40, 336, 15)]
    contiguous += [(112, 432, 14), (128, 816, 9), (88, 1056, 7), (40, 1632, 8)]
    grouped = ((6, 160, 80), (2, 224, 192), (3, 576, 24), (10, 704, 40), (12, 1152, 12), (4, 1920, 16))
    rows = {
        "layer_norm": ((50_000, 192), (9000, 1152), (5000, 1664), (2500, 6144)),
        "rms_norm": ((20_000, 576), (7000, 2304), (1200, 4608)),
        "softmax": ((150_000, 49), (24_000, 257), (9000, 1370), (768, 65_024)),
    }
    sums = ((70_000, 14), (4000, 152), (45_000, 880), (420, 6200), (6000, 13_000), (28, 1_100_000))
    return _square(outer) + _families(contiguous, grouped, rows, sums, [(6500, 2800)])


SUITES: dict[str, Callable[[], list[Size]]] = {
    "sample": lambda: _square(_SAMPLE),
    "timm": lambda: _square(sorted({point for grid in _TIMM_GRIDS for point in product(*grid)})),
    "resnet": lambda: _square(_batches((256,), _RESNET)),
    "resnext": lambda: _square(_batches((256,), _RESNEXT)),
    "wide": lambda: _square(_WIDE),
    "nchw": lambda: _square(_batches((32, 128), _RESNET), "contiguous"),
    "transformer": _transformer,
    "diffusion": lambda: _group_norms("channels_last"),
    "diffusion-nchw": lambda: _group_norms("contiguous"),
    "inner": lambda: _plain(1),
    "outer": lambda: _plain(0),
    "slow-elsewhere": _slow_elsewhere,
    "irregular": _irregular,
    "calibration": _calibration,
    "held-out": _held_out,
}
