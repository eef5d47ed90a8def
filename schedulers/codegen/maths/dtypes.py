"""Types, conversions and numbers as Triton source."""

from heuristics.problem.operand import FLOAT8_ITEMSIZE

# Each type's name in `triton.language`, and in a kernel's signature.
_NAMES = {
    "float8_e4m3fn": ("float8e4nv", "fp8e4nv"),
    "float8_e5m2": ("float8e5", "fp8e5"),
    "float16": ("float16", "fp16"),
    "bfloat16": ("bfloat16", "bf16"),
    "float32": ("float32", "fp32"),
    "float64": ("float64", "fp64"),
    "bool": ("int1", "i1"),
    "uint8": ("uint8", "u8"),
    "int8": ("int8", "i8"),
    "int16": ("int16", "i16"),
    "int32": ("int32", "i32"),
    "int64": ("int64", "i64"),
}


def triton_type(dtype: str) -> str:
    return f"tl.{_NAMES[dtype][0]}"


def signature_type(dtype: str) -> str:
    return _NAMES[dtype][1]


def converted(source: str, given: str, wanted: str) -> str:
    """`source` must bind as tightly as a name does."""
    if given == wanted:
        return source
    if given in FLOAT8_ITEMSIZE:
        return converted(f"from_float8({source})", "float32", wanted)
    if wanted in FLOAT8_ITEMSIZE:
        return f"narrow({converted(source, given, 'float32')}, {triton_type(wanted)})"
    if wanted in ("float16", "bfloat16"):
        return f"narrow({source}, {triton_type(wanted)})"
    return f"({source} != 0)" if wanted == "bool" else f"{source}.to({triton_type(wanted)})"


def literal(number: float, dtype: str) -> str:
    """For an integer type, an infinity stands for the end of its range."""
    if dtype == "bool":
        return str(int(number != 0))
    if dtype.startswith("int"):
        half = 2 ** (int(dtype.removeprefix("int")) - 1)
        return str(
            (number + half) % (2 * half) - half
            if isinstance(number, int)
            else int(max(-half, min(number, half - 1)))
        )
    text = repr(float(number))
    return text if text[-1].isdigit() else f'float("{text}")'
