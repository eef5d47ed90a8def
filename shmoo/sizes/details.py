"""What a file says about a size beyond its extents: the op, and its layout, axes, groups and type."""

import json
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from heuristics.problem.named_ops import CHANNEL_NORMS, LOSSES, NORMALIZATIONS, PLAIN_OPS
from shmoo.sizes.errors import shown
from shmoo.sizes.size import DTYPES

# `shmoo shapes` writes the first five. `shmoo export` writes the op, and the first four as JSON in `spec`.
# Users' files often have a column `dtype` that is not meant for us, so ours has another name.
DETAILS = ("op", "layout", "dims", "groups", "input_dtype", "spec")


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).lower())


_OPS = {_letters(op): op for op in (*PLAIN_OPS, *NORMALIZATIONS, *LOSSES)} | {"bn": "batch_norm"}
_LAYOUTS = dict.fromkeys(("channelslast", "nhwc"), "channels_last")
_LAYOUTS |= dict.fromkeys(("contiguous", "contiguousformat", "nchw"), "contiguous")
_DTYPES = dict.fromkeys(("fp16", "f16", "half"), "float16") | {"bf16": "bfloat16"}
_DTYPES |= dict.fromkeys(("fp32", "f32", "float"), "float32")
_MISSING = ("", "null", "nan", "none", "na", "n/a", "-")
# A column with gaps comes back from pandas as 32.0.
_WHOLE = re.compile(r"(-?[0-9]{1,18})(?:\.0*)?")


def op_named(name: str) -> str | None:
    """Also as a module's class or a kernel spells it: BatchNorm2d, layer_norm_backward."""
    return _OPS.get(re.sub(r"(act|loss)?([123]d)?(forward|backward)?$", "", _letters(name), count=1))


def stated(texts: Mapping[str, str]) -> dict[str, str]:
    return {name: text.strip() for name, text in texts.items() if text.strip().lower() not in _MISSING}


def size_options(given: Mapping[str, str]) -> dict[str, Any]:
    """The keywords of `Size` for what is `stated`. With no op, the other columns may mean anything."""
    if "op" not in given:
        return {}
    if (op := op_named(given["op"])) is None:
        ops = ", ".join(dict.fromkeys(_OPS.values()))
        raise ValueError(f"no op named {shown(given['op'])}: choose one of {ops}")
    options: dict[str, Any] = {"op": op}
    if dtype := given.get("input_dtype"):
        name = _letters(dtype).removeprefix("torch")
        options["dtype"] = _DTYPES.get(name, name if name in DTYPES else dtype)
    if given.get("spec", "").startswith('{"op"'):
        spec = json.loads(given["spec"])
        return options | {name: spec.get(name) for name in ("layout", "dims", "groups")}
    if layout := given.get("layout"):
        options["layout"] = _LAYOUTS.get(_letters(layout).removeprefix("torch"), layout)
    # Beside a channel norm, dims may be its rank; beside a batch norm, groups may be the convolution's.
    if "dims" in given and op not in CHANNEL_NORMS:
        options["dims"] = _axes(given["dims"])
    if "groups" in given and op != "batch_norm":
        options["groups"] = _whole("groups", re.sub(r",0$", "", given["groups"]))
    return options


def _axes(text: str) -> tuple[int, ...] | None:
    if re.fullmatch(r"-?[0-9],0", text) and text != "0,0":
        raise ValueError(f"dims is {shown(text)}, which may be a decimal or two axes: write 1 or 0 1")
    words = re.findall(r"[^][()\s,;']+", "0" if text == "0,0" else text)
    return tuple(_whole("dims", word) for word in words) or None


def _whole(name: str, text: str) -> int:
    if not (found := _WHOLE.fullmatch(text)):
        raise ValueError(f"{name} has {shown(text)}, which is not a whole number")
    return int(found[1])
