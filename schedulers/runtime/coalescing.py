"""Spares Triton most of its time on a long kernel, and leaves the compiled kernel as it would have been.

Triton's Coalesce pass gives each load and store its *vector*: the elements that one thread accesses. For each
access it searches the whole kernel for wider ones, so its time grows with the cube of the unrolled tiles, to
three quarters of a compile. It skips that search if the pointer is a loop's variable. So each access that the
search could not widen is put in a loop of one step, which a later pass removes.
"""

import re
import tempfile
from collections import defaultdict
from collections.abc import Container
from itertools import count
from math import prod
from typing import Any

from triton._C.libtriton import ir, passes
from triton.compiler import ASTSource, make_backend

# With fewer loads and stores of whole tiles, searching is quicker than finding out what to skip.
FEWEST_TILES = 40

# One line of Triton's IR. A tensor has a layout only once the kernel has been converted for a GPU.
_ACCESS = re.compile(
    r"^ *(?:(?P<result>%\S+) = )?tt\.(?P<op>load|store|atomic_\w+) (?P<pointer>[^\s,]+)(?P<rest>.* : \(?"
    r"(?P<type>tensor<(?P<shape>[\dx]+)x!tt\.ptr<(?P<element>\w+)>(?:, (?P<layout>#\w+))?>).*)$",
    re.MULTILINE,
)
_LAYOUT = re.compile(r"^(#\w+) = #ttg\.blocked<\{sizePerThread = \[([\d, ]+)\]", re.MULTILINE)


class QuickSource(ASTSource):  # type: ignore[misc]
    """Runs the compiler's first stage itself, and adds the loops after it, since it would remove them."""

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self.ext = "ttgir"  # the stage to start from

    def make_ir(self, target: Any, options: Any, functions: Any, modules: Any, context: Any) -> Any:
        module = super().make_ir(target, options, functions, modules, context)
        module = make_backend(target).make_ttir(module, {}, options, target.arch)
        text = str(module)
        sizes = [prod(map(int, access["shape"].split("x"))) for access in _ACCESS.finditer(text)]
        # Triton repeats a smaller load in each layout that needs it, which a loop would prevent.
        tiles = {number for number, size in enumerate(sizes) if size >= options.num_warps * target.warp_size}
        if len(tiles) < FEWEST_TILES:
            return module
        trial, manager = _parsed(_in_loops(text, range(len(sizes))), context), ir.pass_manager(context)
        passes.ttir.add_convert_to_ttgpuir(
            manager, f"cuda:{target.arch}", options.num_warps, target.warp_size, options.num_ctas
        )
        passes.ttgpuir.add_coalesce(manager)
        manager.run(trial, "trial")
        return _parsed(_in_loops(text, tiles & _widest(str(trial))), context)


def _widest(coalesced: str) -> set[int]:
    """The numbers of the accesses that no search would widen, from a kernel in which none was made."""
    vectors = {name: prod(map(int, sizes.split(","))) for name, sizes in _LAYOUT.findall(coalesced)}
    accesses, widest = list(_ACCESS.finditer(coalesced)), defaultdict[str, int](int)
    for access in accesses:
        widest[access["shape"]] = max(widest[access["shape"]], vectors[access["layout"]])
    return {
        number
        for number, access in enumerate(accesses)
        if access["op"] == "store" or vectors[access["layout"]] == widest[access["shape"]]
    }


def _in_loops(text: str, chosen: Container[int]) -> str:
    numbers = count()

    def in_a_loop(access: re.Match[str]) -> str:
        number = next(numbers)
        if number not in chosen or access["op"] not in ("load", "store"):
            return access[0]
        name, pointers = f"%once.{number}", access["type"]
        start = f"{name}.from = arith.constant 0 : i32\n{name}.to = arith.constant 1 : i32\n"
        loop = f"scf.for {name}.step = {name}.from to {name}.to step {name}.to"
        loop += f" iter_args({name}.at = {access['pointer']}"
        inside = f"tt.{access['op']} {name}.at{access['rest']}\nscf.yield {name}.at"
        if access["op"] == "store":
            return f"{start}{name} = {loop}) -> ({pointers}) : i32 {{\n{inside} : {pointers}\n}}"
        values = f"tensor<{access['shape']}x{access['element']}>"
        both = f"{pointers}, {values}"
        return (
            f"{start}{name}.none = ub.poison : {values}\n"
            f"{name}, {access['result']} = {loop}, {name}.last = {name}.none) -> ({both}) : i32 {{\n"
            f"{name}.loaded = {inside}, {name}.loaded : {both}\n}}"
        )

    return _ACCESS.sub(in_a_loop, text)


def _parsed(text: str, context: Any) -> Any:
    with tempfile.NamedTemporaryFile("w", suffix=".ttir", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        module = ir.parse_mlir_module(file.name, context)
    module.context = context
    return module
