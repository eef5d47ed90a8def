# mypy: allow-untyped-decorators
"""Device functions for staged rows, which pass through shared memory as one flat run.

A run lies in its buffer as it does in global memory, from an aligned `origin` on. So it moves in and out
16 bytes at a time, though its rows start anywhere. `depth` is as in `shared_tiles.py`.
"""

import numpy as np
import triton
import triton.language as tl

from schedulers.codegen.device_library.interpreter import INTERPRETED, device_function, holding
from schedulers.codegen.device_library.shared_tiles import copy_bytes, read_tile, top

if INTERPRETED:
    from schedulers.codegen.device_library.shared_tiles import bytes_at, memory

    def _read(places: tl.tensor, bits: int) -> tl.tensor:
        elements = memory[bytes_at(places, bits // 8)].view(f"int{bits}")[..., 0]
        return holding(elements.copy(), tl.int16 if bits == 16 else tl.int32, places)

    def _write(places: tl.tensor, tile: tl.tensor, wanted: tl.tensor) -> None:
        elements, chosen = np.ascontiguousarray(tile.handle.data), wanted.handle.data
        memory[bytes_at(places, elements.itemsize)[chosen]] = elements[chosen][:, None].view(np.uint8)

else:

    @triton.jit
    def _read(places: tl.tensor, bits: tl.constexpr) -> tl.tensor:
        if bits == 16:
            tile = tl.inline_asm_elementwise("ld.shared.b16 $0, [$1];", "=h,r", [places], tl.int16, False, 1)
        else:
            tile = tl.inline_asm_elementwise("ld.shared.b32 $0, [$1];", "=r,r", [places], tl.int32, False, 1)
        return tile

    @triton.constexpr_function
    def _write_instruction(bits: int) -> str:
        return f"{{ .reg .pred p; setp.ne.b32 p, $2, 0; @p st.shared.b{bits} [$1], $3; mov.b32 $0, 0; }}"

    @triton.jit
    def _write(places: tl.tensor, tile: tl.tensor, wanted: tl.tensor) -> None:
        bits: tl.constexpr = tile.dtype.primitive_bitwidth
        kinds: tl.constexpr = "=r,r,r,h" if bits == 16 else "=r,r,r,r"
        arguments = [places, wanted.to(tl.int32), tile]
        tl.inline_asm_elementwise(_write_instruction(bits), kinds, arguments, tl.int32, False, 1)


@device_function
def copy_run(
    depth: tl.tensor, origin: tl.tensor, end: tl.tensor, threads: tl.constexpr, batches: tl.constexpr
) -> None:
    """Starts to copy the elements up to `end`. Each thread takes one vector in each batch."""
    itemsize: tl.constexpr = origin.dtype.element_ty.primitive_bitwidth // 8
    for batch in tl.static_range(batches):
        first = (batch * threads + tl.arange(0, threads)[None, :]) * (16 // itemsize)
        count = tl.minimum(tl.maximum((end - first) * itemsize, 0), 16)
        copy_bytes(top() - depth + first * itemsize, origin + first, count, 16)


@device_function
def read_elements(depth: tl.tensor, origin: tl.tensor, index: tl.tensor) -> tl.tensor:
    dtype: tl.constexpr = origin.dtype.element_ty
    places = top() - depth + index * (dtype.primitive_bitwidth // 8)
    return _read(places, dtype.primitive_bitwidth).to(dtype, bitcast=True)


@device_function
def write_elements(
    depth: tl.tensor, origin: tl.tensor, index: tl.tensor, tile: tl.tensor, wanted: tl.tensor
) -> None:
    dtype: tl.constexpr = origin.dtype.element_ty
    bits = tile.to(dtype).to(tl.int16 if dtype.primitive_bitwidth == 16 else tl.int32, bitcast=True)
    places = top() - depth + index * (dtype.primitive_bitwidth // 8)
    _write(places, tl.broadcast_to(bits, index.shape), tl.broadcast_to(wanted, index.shape))


@device_function
def store_run(
    depth: tl.tensor,
    origin: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    threads: tl.constexpr,
    batches: tl.constexpr,
) -> None:
    """Stores the elements from `start` to `end`. A vector that is partly another block's goes one by one."""
    vector: tl.constexpr = 128 // origin.dtype.element_ty.primitive_bitwidth
    first = (start + vector - 1) // vector * vector
    last = tl.maximum(end, first) // vector * vector
    for batch in tl.static_range(batches):
        index = batch * threads * vector + tl.arange(0, threads * vector)[None, :]
        vectors = read_tile(depth - batch * threads * 16, origin + index, 16)
        tl.store(origin + index, vectors, (index >= first) & (index < last))
    nth = tl.arange(0, 2 * vector)
    loose = tl.where(nth < vector, start + nth, last + nth - vector)
    wanted = loose < tl.where(nth < vector, tl.minimum(first, end), end)
    tl.store(origin + loose, read_elements(depth, origin, tl.where(wanted, loose, start)), wanted)
