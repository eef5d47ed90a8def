# mypy: allow-untyped-decorators
"""Device functions that generated kernels call.

Where Triton's interpreter is slow or wrong, it gets a plain Python form with the same meaning.
"""

from collections.abc import Callable, Iterator
from typing import Any

import triton
import triton.language as tl

INTERPRETED = not isinstance(tl.sum, triton.JITFunction)


def device_function(function: Any) -> Any:
    # The interpreter patches the whole language again on each call of a jitted function.
    return function if INTERPRETED else triton.jit(function)


@device_function
def arrive(flag: tl.tensor, arrivals: tl.tensor, leader: tl.tensor) -> tl.tensor:
    """Publish this block's stores and count it in. Returns the flag as it was before.

    The increments of one round add up to 2**31. So the last arrival flips the sign and leaves the other
    bits zero, and a flag is ready for the next launch with no reset.
    """
    tl.debug_barrier()
    return tl.atomic_add(flag, increment(arrivals, leader), sem="acq_rel")


@device_function
def increment(arrivals: tl.tensor, leader: tl.tensor) -> tl.tensor:
    return tl.where(leader, (2147483647 - arrivals.to(tl.int32) + 1) + 1, 1)


@device_function
def arrives_last(flag: tl.tensor, arrivals: tl.tensor, leader: tl.tensor) -> tl.tensor:
    before = arrive(flag, arrivals, leader)
    return (before ^ (before + increment(arrivals, leader))) < 0


@device_function
def grid_barrier(flag: tl.tensor, arrivals: tl.tensor, leader: tl.tensor) -> None:
    """Only for a cooperative launch, under which all the blocks are resident."""
    before = arrive(flag, arrivals, leader)
    now = before + increment(arrivals, leader)
    while (before ^ now) >= 0:
        now = tl.atomic_add(flag, 0, sem="acquire")
    tl.debug_barrier()


@device_function
def pack(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Two fp32 values as one word."""
    return low.to(tl.uint32, bitcast=True).to(tl.uint64) | (high.to(tl.uint32, bitcast=True).to(tl.uint64) << 32)


@device_function
def unpack(word: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return word.to(tl.uint32).to(tl.float32, bitcast=True), (word >> 32).to(tl.uint32).to(tl.float32, bitcast=True)


def polling_ptx(count: int) -> tl.constexpr:
    """Reads `count` slots in each thread until the wanted ones all bear the tag."""
    slots = range(count)
    lines = [
        f".reg .pred wait<{count}>, any; .reg .b128 slot<{count}>; .reg .b64 word<{count}>, tag<{count}>;",
        *(f"setp.ne.b32 wait{n}, ${2 * count + n}, 0; mov.b64 tag{n}, 0; mov.b128 slot{n}, {{tag{n}, tag{n}}};" for n in slots),
        "POLL:",
        *(f"@wait{n} ld.relaxed.gpu.global.b128 slot{n}, [${count + n}];" for n in slots),
        *(f"mov.b128 {{word{n}, tag{n}}}, slot{n};" for n in slots),
        *(f"setp.ne.and.b64 wait{n}, tag{n}, ${3 * count + n}, wait{n};" for n in slots),
        "mov.pred any, wait0;",
        *(f"or.pred any, any, wait{n};" for n in slots[1:]),
        "vote.sync.any.pred any, any, 0xffffffff; @any bra.uni POLL;",
        *(f"mov.b64 ${n}, word{n};" for n in slots),
    ]
    constraints = ",".join(kind for kind in ("=l", "l", "r", "l") for _ in slots)
    return tl.constexpr("{\n" + "\n".join(lines) + "\n}"), tl.constexpr(constraints)


if INTERPRETED:

    def post(slots: tl.tensor, word: tl.tensor, wanted: tl.tensor, tag: tl.tensor) -> None:
        slots = tl.broadcast_to(slots, wanted.shape)
        tl.store(slots, word, wanted)
        tl.store(slots + 1, tag, wanted)

    def collect(slots: tl.tensor, wanted: tl.tensor, tag: tl.tensor, *ptx: Any) -> tl.tensor:
        slots = tl.broadcast_to(slots, wanted.shape)
        if (wanted & (tl.load(slots + 1, wanted) != tag)).handle.data.any():
            raise RuntimeError("a block waits for a slot that no earlier phase has posted")
        return tl.load(slots, wanted, 0)

    def loop(start: Any, stop: Any, step: Any, num_stages: int = 1) -> Iterator[tl.tensor]:
        # Triton 3.6 cannot turn a run-time bound into an int under numpy 2.4.
        first, last, stride = (n.handle.data.item() if tl.tensor is type(n) else n for n in (start, stop, step))
        return (tl.full((), index, tl.int32 if last < 2**31 else tl.int64) for index in range(first, last, stride))

    def reduce_lanes(state: tuple[tl.tensor, ...], axis: int, merge: Callable[..., Any]) -> Any:
        # A tree of whole-tensor merges: the interpreter's own reduce merges one element at a time.
        if len(state[0].shape) == 3:
            _, a, b = map(int, state[0].shape)
            flat = reduce_lanes(tuple(tl.reshape(part, (int(part.shape[0]), a * b)) for part in state), 0, merge)
            return tuple(tl.reshape(part, (a, b)) for part in flat)
        parts = [part if axis else tl.trans(part, 1, 0) for part in state]
        rows, lanes = map(int, parts[0].shape)
        while lanes > 1:
            lanes //= 2
            left, right = zip(*(tl.split(tl.reshape(part, (rows, lanes, 2))) for part in parts), strict=True)
            parts = list(merge(*left, *right))
        return tuple(tl.reshape(part, (rows,)) for part in parts)

    def narrow(value: tl.tensor, dtype: tl.dtype) -> tl.tensor:
        if dtype != tl.bfloat16:
            return value.to(dtype)
        # The interpreter's cast truncates; this rounds to nearest even, as the GPU does.
        bits = value.to(tl.float32).to(tl.uint32, bitcast=True)
        rounded = tl.where(value != value, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        return rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)

    def opaque(tile: tl.tensor) -> tl.tensor:
        return tile

    def ratio(a: tl.tensor, b: tl.tensor) -> tl.tensor:
        return a / b

else:
    loop = tl.range
    reduce_lanes = tl.reduce

    @triton.jit
    def post(slots: tl.tensor, word: tl.tensor, wanted: tl.tensor, tag: tl.tensor) -> None:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; .reg .b128 slot; setp.ne.b32 p, $3, 0; mov.b128 slot, {$2, $4}; "
            "@p st.relaxed.gpu.global.b128 [$1], slot; mov.b32 $0, 0; }",
            "=r,l,l,r,l", [slots.to(tl.int64), word, wanted.to(tl.int32), tag], tl.int32, is_pure=False, pack=1,
        )

    @triton.jit
    def collect(slots: tl.tensor, wanted: tl.tensor, tag: tl.tensor, ptx: tl.constexpr, constraints: tl.constexpr, count: tl.constexpr) -> tl.tensor:
        return tl.inline_asm_elementwise(
            ptx, constraints, [slots.to(tl.int64), wanted.to(tl.int32), tag], tl.uint64, is_pure=False, pack=count
        )

    @triton.jit
    def narrow(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
        return value.to(dtype)

    @triton.jit
    def opaque(tile: tl.tensor) -> tl.tensor:
        """A 16-bit tile unchanged. Hides it from the compiler, which would keep its fp32 copy alive."""
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tile], tile.dtype, is_pure=False, pack=2)

    @triton.jit
    def ratio(a: tl.tensor, b: tl.tensor) -> tl.tensor:
        """a / b for counts, which need none of the range checks of a full fp32 division."""
        if b.dtype == tl.float32:
            quotient = a * tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [b], b.dtype, True, 1)
        else:
            quotient = a / b
        return quotient


@device_function
def reciprocal(count: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Exactly 1 for a count of 1."""
    return ratio(tl.full((), 1.0, dtype), tl.full((), count, dtype))
