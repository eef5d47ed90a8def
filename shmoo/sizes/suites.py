"""Built-in lists of sizes."""

from itertools import product

from shmoo.sizes.size import Size

# The two grids of nvFuser's TIMM batch-norm benchmarks, as (N, C, H) with W = H.
_TIMM_GRIDS = (
    ((8, 16, 32, 64, 128, 256), (24, 40, 48, 56, 72, 152, 184, 200, 368), (7, 14, 28, 56, 112)),
    ((128, 256, 512, 1024, 2048), (24, 40, 48, 56, 72, 152), (7, 14, 28, 56)),
)
_TIMM = sorted({point for grid in _TIMM_GRIDS for point in product(*grid)})
# From 19 KB to 116 MB: one block, a latency-bound exchange, all on chip, and read twice.
_SAMPLE = ((8, 24, 7), (16, 40, 7), (32, 56, 14), (256, 368, 7), (64, 152, 28), (256, 72, 56))

SUITES = {
    name: [Size(n, c, h, h) for n, c, h in points] for name, points in (("sample", _SAMPLE), ("timm", _TIMM))
}
