"""Runs in a process without TRITON_INTERPRET."""

import json
import re

from tests.schedulers.compile_tasks import compiled


def tile_accesses(code, phases):
    """For each access to a tile of bf16 or fp8: its kind, the side along which lanes lie, and its vector."""
    text, found = compiled(code, phases).asm["ttgir"], []
    for kind, layout in re.findall(
        r"tt\.(load|store) .*tensor<\d+x\d+x!tt.ptr<(?:bf16|f8\w+)>, (#\w+)>", text
    ):
        vector, order = map(
            json.loads, re.search(rf"{layout} = .*?(\[.*?]).*order = (\[.*?])", text).groups()
        )
        found.append((kind, order[0], vector[order[0]]))
    return found


def tile_products(code, phases):
    """The multiplications of whole tiles of floats."""
    return len(re.findall(r"arith\.mulf .*tensor<\d+x\d+xf32", compiled(code, phases).asm["ttgir"]))


def loads_after_first_comparison(code, phases):
    """The loads of held tiles that the assembler starts only once it has compared a float."""
    machine_code = compiled(code, phases).asm["sass"]
    return len(re.findall(r"LDG\.E\.EF", machine_code[machine_code.index("FSETP") :]))
