# mypy: allow-untyped-decorators
"""Device functions with which a cluster's blocks read words in each other's shared memory.

A word's place is its `depth`, as a tile's is in `shared_tiles.py`.
"""

from typing import Any

import numpy as np
import triton
import triton.language as tl

from schedulers.codegen.device_library.interpreter import INTERPRETED, holding
from schedulers.codegen.device_library.shared_tiles import top

if INTERPRETED:
    # A phase goes through all blocks and entrances before the next begins, so their words are kept apart.
    _words: dict[tuple[int, int, int], int] = {}

    def _spread(*values: tl.tensor) -> list[Any]:
        return list(np.broadcast_arrays(*(value.handle.data for value in values)))

    def leave_word(depth: tl.tensor, word: tl.tensor, wanted: tl.tensor, tile: tl.tensor) -> None:
        *columns, mask = _spread(tl.cast(tile, tl.int64), tl.program_id(0), depth, word, wanted)
        for entrance, block, place, value in zip(*(column[mask] for column in columns), strict=True):
            _words[entrance, block, place] = value

    def fetch_word(depth: tl.tensor, block: tl.tensor, wanted: tl.tensor, tile: tl.tensor) -> tl.tensor:
        *columns, mask = _spread(tl.cast(tile, tl.int64), block, depth, wanted)
        words = np.zeros(mask.shape, np.uint64)
        words[mask] = [_words[key] for key in zip(*(column[mask] for column in columns), strict=True)]
        return holding(words, tl.uint64, wanted)

    def release_words() -> None:
        pass

    def await_cluster() -> None:
        pass

else:

    @triton.jit
    def leave_word(depth: tl.tensor, word: tl.tensor, wanted: tl.tensor, tile: tl.tensor) -> None:
        """In this block's shared memory. Only the interpreter needs the output `tile` that it is for."""
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.shared.b64 [$1], $2; mov.b32 $0, 0; }",
            "=r,r,l,r",
            [top() - depth.to(tl.int32), word, wanted.to(tl.int32)],
            tl.int32,
            is_pure=False,
            pack=1,
        )

    @triton.jit
    def fetch_word(depth: tl.tensor, block: tl.tensor, wanted: tl.tensor, tile: tl.tensor) -> tl.tensor:
        """What that `block` of the cluster left, where it is wanted; 0 elsewhere."""
        return tl.inline_asm_elementwise(
            "{ .reg .pred p; .reg .b32 there; setp.ne.b32 p, $3, 0; mapa.shared::cluster.u32 there, $1, $2; "
            "mov.b64 $0, 0; @p ld.shared::cluster.b64 $0, [there]; }",
            "=l,r,r,r",
            [top() - depth.to(tl.int32), tl.where(wanted, block, 0).to(tl.int32), wanted.to(tl.int32)],
            tl.uint64,
            is_pure=False,
            pack=1,
        )

    @triton.jit
    def release_words() -> None:
        """Orders only shared memory. The barrier's own fence would wait for every store to reach the L2."""
        fence: tl.constexpr = "fence.release.sync_restrict::shared::cta.cluster; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(fence, "=r", [], tl.int32, False, 1)

    @triton.jit
    def await_cluster() -> None:
        barrier: tl.constexpr = "barrier.cluster.arrive.relaxed; barrier.cluster.wait; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(barrier, "=r", [], tl.int32, False, 1)
