from heuristics.arithmetic import cdiv, ceil_pow2, clamp
from schedulers.codegen.indexing import Indexing, Size
from schedulers.codegen.state import StageState, literal
from schedulers.codegen.writer import Writer
import os

MOST_SLOTS = 4


class Mailbox:
    def __init__(self, indexing: Indexing) -> None:
        self.indexing = indexing
        self.geometry = g = indexing.geometry
        problem, params = g.problem, g.params
        self.hops = params.exchange_hops
        self.folded = indexing.folded
        results, blocks = (problem.keep_size, g.blocks) if self.folded else (g.keep_tile, params.grid_splits)
        self.share = g.keep_tile if self.hops == 1 else ceil_pow2(cdiv(results, blocks))
        self.lanes = min(max(1, g.threads // self.share), ceil_pow2(g.partials))
        self.each = clamp(ceil_pow2(cdiv(g.partials, self.lanes)), 1, MOST_SLOTS)
        self.looped = g.partials > self.lanes * self.each
        self.sizes = {
            "partials": Size(g.partials),
            "fold_bits": Size(params.row_fold.bit_length() - 1),
            "tail": Size(problem.reduce_size % (indexing.span * params.row_fold)),
        }
        self.workspace_elements = 2 * problem.keep_size * (g.partials + 1)
        self.flag_words = g.blocks

    def prelude(self, write: Writer) -> None:
        for n in sorted({1, self.each}):
            write(f"PTX{n}, CONSTRAINTS{n} = polling_ptx({n})")

    def _words(self, state: StageState) -> list[str]:
        return [n for n in state.names if n not in state.counters]

    def publish(self, write: Writer, state: StageState) -> None:
        ix = self.indexing
        a, b = self._words(state)
        slot = "(split << fold_bits) + column // keep_size" if self.folded else "split"
        first = ix.per_position(f"(tl.arange(0, {self.geometry.reduce_tile}) == 0)")
        write(f"slot = keep * partials + {slot}")
        write(f"post({ix.per_result('(workspace + 2 * slot)')}, {ix.per_result(f'pack({a}, {b})')}, {first} & {ix.per_result('in_range')}, tag)")

    def _gather(self, write: Writer, state: StageState, keep: str, ok: str) -> None:
        a, b = self._words(state)
        rt = self.geometry.reduce_tile
        shape = (self.share, self.lanes)
        if self.looped:
            state.start(write, shape, "_all")
        with write.block(f"for first in loop(0, partials, {self.lanes * self.each}, num_stages=1)" if self.looped else None):
            start = "first + " if self.looped else ""
            write(f"part = {start}tl.arange(0, {self.each})[:, None, None] * {self.lanes} + tl.arange(0, {self.lanes})[None, None, :]")
            write(f"wanted = {ok}[None, :, None] & (part < partials)")
            write(f"slots = workspace + 2 * ({keep}[None, :, None] * partials + part)")
            for c in state.counters:
                write("last = ((tail + (~part & ((1 << fold_bits) - 1))) >> fold_bits) - (part >> fold_bits) * %d" % rt if self.folded else f"last = tail - part * {rt}")
                write(f"{c}_next = tl.where(wanted, full_steps * {rt} + tl.minimum(tl.maximum(last, 0), {rt}), 0).to(tl.float32)")
            n = self.each
            write(f"{a}_next, {b}_next = unpack(collect(slots, wanted, tag, PTX{n}, CONSTRAINTS{n}, {n}))")
            write(f"{state.spelled('_some' if self.looped else '_all')} = reduce_lanes(({state.spelled('_next')}), 0, {state.merge})")
            if self.looped:
                both = ", ".join(name + side for side in ("_all", "_some") for name in state.names)
                write(f"{state.spelled('_all')} = {state.merge}({both})")

    def relay(self, write: Writer, state: StageState) -> None:
        a, b = self._words(state)
        if self.folded:
            write(f"own = (split * tiles + tile) * {self.share} + tl.arange(0, {self.share})", "owned = own < keep_size")
        else:
            kt = self.geometry.keep_tile
            write(f"own = tile * {kt} + split * {self.share} + tl.arange(0, {self.share})", f"owned = own < tl.minimum(keep_size, (tile + 1) * {kt})")
        self._gather(write, state, "own", "owned")
        write(f"{state.spelled('_own')} = reduce_lanes(({state.spelled('_all')}), 1, {state.merge})")
        write(f"post((workspace + 2 * (keep_size * partials + own))[:, None], pack({a}_own, {b}_own)[:, None], owned[:, None] & (tl.arange(0, {self.lanes}) == 0)[None, :], tag)")

    def gather(self, write: Writer, state: StageState) -> None:
        a, b = self._words(state)
        if self.hops == 1:
            self._gather(write, state, "keep", "in_range")
            state.reduce(write, "_all", axis=1)
        else:
            write("asks = in_range[:, None] & (tl.arange(0, 4) == 0)[None, :]")
            write(f"{a}_got, {b}_got = unpack(collect((workspace + 2 * (keep_size * partials + keep))[:, None], asks, tag, PTX1, CONSTRAINTS1, 1))")
            write(f"{a}, {b} = tl.sum({a}_got, 1), tl.sum({b}_got, 1)")
