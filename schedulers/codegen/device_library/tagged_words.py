# mypy: allow-untyped-decorators
"""Device functions that pack a state into words, post them with a tag, and poll for them."""

import triton
import triton.language as tl

from schedulers.codegen.device_library.interpreter import INTERPRETED, device_function


@device_function
def pack(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Two fp32 values as one word."""
    high_bits = high.to(tl.uint32, bitcast=True).to(tl.uint64) << 32
    return low.to(tl.uint32, bitcast=True).to(tl.uint64) | high_bits


@device_function
def unpack(word: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    low, high = word.to(tl.uint32), (word >> 32).to(tl.uint32)
    return low.to(tl.float32, bitcast=True), high.to(tl.float32, bitcast=True)


if INTERPRETED:

    def _spread(value: tl.tensor, like: tl.tensor) -> tl.tensor:
        # The interpreter refuses a plain broadcast of one element: it is a read-only array.
        return value + tl.full(like.shape, 0, tl.int32)

    def post(slots: tl.tensor, word: tl.tensor, wanted: tl.tensor, tag: tl.tensor) -> None:
        slots = _spread(slots, wanted)
        tl.store(slots, _spread(word.to(tl.int64, bitcast=True), wanted), wanted)
        tl.store(slots + 1, tag, wanted)

    def collect(slots: tl.tensor, wanted: tl.tensor, tag: tl.tensor, together: int) -> tl.tensor:
        slots = _spread(slots, wanted)
        if (wanted & (tl.load(slots + 1, wanted) != tag)).handle.data.any():
            raise RuntimeError("a block waits for a slot that no earlier phase has posted")
        return tl.load(slots, wanted, 0).to(tl.uint64, bitcast=True)

else:

    @triton.jit
    def post(slots: tl.tensor, word: tl.tensor, wanted: tl.tensor, tag: tl.tensor) -> None:
        """One atomic 16-byte store: whoever sees the tag sees the word, so no fence is needed."""
        tl.inline_asm_elementwise(
            "{ .reg .pred wanted; .reg .b128 slot; setp.ne.b32 wanted, $3, 0; mov.b128 slot, {$2, $4}; "
            "@wanted st.relaxed.gpu.global.b128 [$1], slot; mov.b32 $0, 0; }",
            "=r,l,l,r,l",
            [slots.to(tl.int64), word, wanted.to(tl.int32), tag],
            tl.int32,
            is_pure=False,
            pack=1,
        )

    @triton.constexpr_function
    def _polling_ptx(count: int) -> str:
        """The operands are `count` each of words, addresses, masks and tags."""
        clear, load, test, results = "", "", "", ""
        for n in range(count):
            clear += f"setp.ne.b32 wait{n}, ${2 * count + n}, 0; mov.b128 slot{n}, {{zero, zero}};\n"
            load += f"@wait{n} ld.relaxed.gpu.global.b128 slot{n}, [${count + n}];\n"
            test += f"mov.b128 {{word{n}, tag}}, slot{n}; "
            test += f"setp.ne.and.b64 wait{n}, tag, ${3 * count + n}, wait{n}; or.pred any, any, wait{n};\n"
            results += f"mov.b64 ${n}, word{n};\n"
        return (
            f"{{ .reg .pred wait<{count}>, any; .reg .b128 slot<{count}>;\n"
            f".reg .b64 word<{count}>, tag, zero; mov.b64 zero, 0;\n"
            f"{clear}POLL:\n{load}mov.pred any, 0;\n{test}"
            f"vote.sync.any.pred any, any, 0xffffffff; @any bra.uni POLL;\n{results}}}"
        )

    @triton.constexpr_function
    def _polling_constraints(count: int) -> str:
        return ",".join(["=l"] * count + ["l"] * count + ["r"] * count + ["l"] * count)

    @triton.jit
    def collect(slots: tl.tensor, wanted: tl.tensor, tag: tl.tensor, together: tl.constexpr) -> tl.tensor:
        """The words in the wanted slots, once they bear the tag; 0 elsewhere. Only for a cooperative launch.

        A thread polls `together` slots at a time, so the tile must have that many for each thread.
        """
        return tl.inline_asm_elementwise(
            _polling_ptx(together),
            _polling_constraints(together),
            [slots.to(tl.int64), wanted.to(tl.int32), tag],
            tl.uint64,
            is_pure=False,
            pack=together,
        )
