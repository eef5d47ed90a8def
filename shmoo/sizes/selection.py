"""The sizes that --suite, --shapes or --model ask for."""

import os
from pathlib import Path

from shmoo.sizes.drawn import Request, drawn_sizes, means_random
from shmoo.sizes.files import read_sizes
from shmoo.sizes.models import model_sizes
from shmoo.sizes.size import Size
from shmoo.sizes.suites import SUITES
from shmoo.terminal import log

DEFAULT_BATCH = 128
REGIONS_SUITE = "regions"


def shapes(
    *,
    suite: str | None = None,
    file: str | os.PathLike[str] | None = None,
    model: str | None = None,
    batch: int | None = None,
    image_size: int | None = None,
) -> list[Size]:
    """The sizes of suites, a file or timm models; with none of them, all TIMM sizes."""
    if sum(source is not None for source in (suite, file, model)) > 1:
        raise ValueError("give only one of a suite, a shapes file and a model")
    if model is not None:
        count = DEFAULT_BATCH if batch is None else batch
        return [size for name in listed(model) for size in _layers(name, count, image_size)]
    if batch is not None or image_size is not None:
        raise ValueError("a batch or an image size applies only to a model")
    if file is not None:
        return read_sizes(Path(file))
    names = listed("timm" if suite is None else suite)
    if any(map(means_regions, names)):
        raise ValueError(
            "the suite regions holds torch functions, not sizes: "
            "give it by itself to `shmoo bench` or `shmoo sweep`"
        )
    return [size for name in names for size in _suite(name)]


def _suite(name: str) -> list[Size]:
    if means_random(name):
        return drawn_sizes(Request.read(name))
    if name not in SUITES:
        raise ValueError(f"no suite named {name!r}: choose from {', '.join(SUITES)}, random:SEED")
    return SUITES[name]()


def means_regions(suite: str) -> bool:
    """Whether it is "regions", or some of them, as in "regions:adaln,bias_gelu"."""
    return suite.partition(":")[0].strip() == REGIONS_SUITE


def listed(names: str) -> list[str]:
    """Each of the names between commas, once."""
    return list(dict.fromkeys(name.strip() for name in names.split(",")))


def _layers(model: str, batch: int, image_size: int | None) -> list[Size]:
    found = model_sizes(model, batch, image_size)
    if found.left_out:
        kinds = ", ".join(f"{count} {kind}" for kind, count in found.left_out.items())
        log.warning("These layers of %s are no op that is swept: %s", model, kinds)
    return found.sizes
