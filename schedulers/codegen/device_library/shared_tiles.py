# mypy: allow-untyped-decorators
"""Device functions that put tiles into shared memory, and read them from there.

Triton has no way to name shared memory, so these use inline assembly. A kernel is launched with more of it
than Triton asked for. Triton's part is at the bottom, and a tile's place is given by its `depth`: the bytes
from its start to the top.

Within a tile, a vector's place follows from its row and column, whichever thread handles it. With a barrier
between the write and the read, no layout that Triton may choose can change a result.
"""

from typing import Any

import numpy as np
import triton
import triton.language as tl

from schedulers.codegen.device_library.interpreter import INTERPRETED, device_function, holding

if INTERPRETED:
    # Blocks run one after another, so they can all use the same bytes. No card has more.
    memory = np.zeros(1 << 18, np.uint8)

    def top() -> tl.tensor:
        return tl.full((), memory.size, tl.int32)

    def bytes_at(places: tl.tensor, size: int) -> Any:
        assert places.handle.data.min() >= 0
        return places.handle.data[..., None] + np.arange(size)

    def copy_bytes(places: tl.tensor, addresses: tl.tensor, counts: tl.tensor, size: int) -> None:
        assert not (addresses.handle.data[counts.handle.data > 0] % size).any(), "a copy must be aligned"
        first, nth = addresses.to(tl.pointer_type(tl.uint8))[:, :, None], tl.arange(0, size)[None, None, :]
        memory[bytes_at(places, size)] = tl.load(first + nth, nth < counts[:, :, None], 0).handle.data

    def _read(places: tl.tensor, size: int) -> tuple[tl.tensor, ...]:
        words = memory[bytes_at(places, size)].view(np.int32)
        return tuple(holding(words[..., n].copy(), tl.int32, places) for n in range(size // 4))

    def _write(places: tl.tensor, words: tuple[tl.tensor, ...], wanted: tl.tensor) -> None:
        if wanted.handle.data.all():
            vectors = np.stack([word.handle.data for word in words], -1)
            memory[bytes_at(places, 4 * len(words))] = vectors.view(np.uint8)

    def close_copies() -> None:
        pass

    def await_copies(pending: int = 0) -> None:
        pass

    def declare_shared_memory(never: tl.tensor) -> None:
        memory.fill(0xFF)  # NaN in every type, so that a read of what was never copied shows

else:

    @triton.jit
    def declare_shared_memory(never: tl.tensor) -> None:
        """Triton declares `global_smem` only in a kernel that uses it, as a histogram always does."""
        if never:
            counts = tl.histogram(tl.arange(0, 32), 32)
            tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [counts], tl.int32, False, 1)

    @triton.jit
    def top() -> tl.tensor:
        return tl.inline_asm_elementwise(
            "{ .reg .b32 size; mov.u32 size, %dynamic_smem_size; "
            "mov.u32 $0, global_smem; add.u32 $0, $0, size; }",
            "=r",
            [],
            tl.int32,
            is_pure=True,
            pack=1,
        )

    @triton.constexpr_function
    def _copy_instruction(size: int) -> str:
        """Only copies of 16 bytes can bypass the L1."""
        return f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$1], [$2], {size}, $3; mov.b32 $0, 0;"

    @triton.jit
    def copy_bytes(places: tl.tensor, addresses: tl.tensor, counts: tl.tensor, size: tl.constexpr) -> None:
        """Of each vector, only its count of bytes is read. The rest becomes zeros."""
        arguments = [places, addresses.to(tl.int64), counts]
        tl.inline_asm_elementwise(
            _copy_instruction(size), "=r,r,l,r", arguments, tl.int32, is_pure=False, pack=1
        )

    @triton.jit
    def _read(places: tl.tensor, size: tl.constexpr) -> tl.tuple:
        if size == 16:
            words = tl.inline_asm_elementwise(
                "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];",
                "=r,=r,=r,=r,r",
                [places],
                (tl.int32, tl.int32, tl.int32, tl.int32),
                is_pure=False,
                pack=1,
            )
        elif size == 8:
            words = tl.inline_asm_elementwise(
                "ld.shared.v2.b32 {$0, $1}, [$2];", "=r,=r,r", [places], (tl.int32, tl.int32), False, 1
            )
        else:
            words = tl.inline_asm_elementwise(
                "ld.shared.b32 $0, [$1];", "=r,r", [places], (tl.int32,), False, 1
            )
        return words

    @triton.constexpr_function
    def _write_instruction(words: int) -> str:
        kind, registers = f".v{words}" * (words > 1), ", ".join(f"${3 + n}" for n in range(words))
        store = f"@p st.shared{kind}.b32 [$1], {{{registers}}};"
        return f"{{ .reg .pred p; setp.ne.b32 p, $2, 0; {store} mov.b32 $0, 0; }}"

    @triton.constexpr_function
    def _registers(count: int) -> str:
        return "=r" + ",r" * count

    @triton.jit
    def _write(places: tl.tensor, words: tl.tuple, wanted: tl.tensor) -> None:
        arguments = (places, wanted.to(tl.int32)) + words  # noqa: RUF005 - Triton cannot unpack a tuple
        tl.inline_asm_elementwise(
            _write_instruction(len(words)), _registers(2 + len(words)), arguments, tl.int32, False, 1
        )

    @triton.jit
    def close_copies() -> None:
        """Ends a group of copies. Left until the wait, this would queue behind every later load and store."""
        tl.inline_asm_elementwise("cp.async.commit_group; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1)

    @triton.constexpr_function
    def _wait_instruction(pending: int) -> str:
        return f"cp.async.wait_group {pending}; mov.b32 $0, 0;"

    @triton.jit
    def await_copies(pending: tl.constexpr = 0) -> None:
        """Until the block's groups of copies have landed, but for the latest `pending` ones."""
        tl.inline_asm_elementwise(_wait_instruction(pending), "=r", [], tl.int32, False, 1)
        tl.debug_barrier()


@device_function
def _places(depth: tl.tensor, rows: tl.constexpr, vectors: tl.constexpr, size: tl.constexpr) -> tl.tensor:
    """Neighbouring vectors follow each other, so a warp's accesses meet in no bank."""
    numbers = tl.arange(0, rows)[:, None] * vectors + tl.arange(0, vectors)[None, :]
    return top() + numbers * size - depth


@device_function
def copy_tile(depth: tl.tensor, addresses: tl.tensor, wanted: tl.tensor, size: tl.constexpr) -> None:
    """Starts a copy, which takes no registers. `addresses` are of the tile's vectors, of `size` bytes."""
    places = _places(depth, addresses.shape[0], addresses.shape[1], size)
    copy_bytes(places, addresses, tl.where(tl.broadcast_to(wanted, addresses.shape), size, 0), size)


@device_function
def keep_tile(depth: tl.tensor, tile: tl.tensor, wanted: tl.tensor, size: tl.constexpr) -> None:
    """Stores a tile that is in registers, where `copy_tile` would put it."""
    rows: tl.constexpr = tile.shape[0]
    vectors: tl.constexpr = tile.shape[1] * tile.dtype.primitive_bitwidth // (8 * size)
    if tile.dtype.primitive_bitwidth == 16:
        low, high = tl.split(tl.reshape(tile.to(tl.uint16, bitcast=True), (rows, tile.shape[1] // 2, 2)))
        bits = (low.to(tl.uint32) | (high.to(tl.uint32) << 16)).to(tl.int32, bitcast=True)
    else:
        bits = tile.to(tl.int32, bitcast=True)
    if size == 16:
        even, odd = tl.split(tl.reshape(bits, (rows, vectors, 2, 2)))
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
        _write(_places(depth, rows, vectors, size), (first, second, third, fourth), wanted)
    elif size == 8:
        first, second = tl.split(tl.reshape(bits, (rows, vectors, 2)))
        _write(_places(depth, rows, vectors, size), (first, second), wanted)
    else:
        _write(_places(depth, rows, vectors, size), (bits,), wanted)


@device_function
def read_tile(depth: tl.tensor, origin: tl.tensor, size: tl.constexpr) -> tl.tensor:
    """A tile that was copied. `origin` has the address that each of its elements came from."""
    dtype: tl.constexpr = origin.dtype.element_ty
    vector: tl.constexpr = 8 * size // dtype.primitive_bitwidth
    words = _read(_places(depth, origin.shape[0], origin.shape[1] // vector, size), size)
    if size == 16:
        bits = tl.join(tl.join(words[0], words[2]), tl.join(words[1], words[3]))
    elif size == 8:
        bits = tl.join(words[0], words[1])
    else:
        bits = words[0]
    if dtype.primitive_bitwidth == 16:
        bits = tl.join(bits.to(tl.int16), (bits >> 16).to(tl.int16))
    tile = tl.reshape(bits, origin.shape).to(dtype, bitcast=True)
    # This load never happens, and the assembler drops it. It makes Triton lay the tile out as a loaded one.
    return tl.load(origin, tl.program_id(0) < 0, tile)
