"""The builder of statements, and the printer."""

from textwrap import dedent

import pytest

from schedulers.codegen.kernel_ir import Builder, Function, printed


def body_of(code):
    return dedent(printed("", [Function("f", [["x"]], code.body)]).partition("def f(x):\n")[2])


def test_a_scope_has_variables_of_its_own_and_sees_the_outer_ones():
    code = Builder()
    code.let(lane="1", mask="2")
    with code.scope("_ends"):
        code.let(mask=f"{code.names.mask} + {code.names.lane}")
        code.assign("total", code.names.mask)
    code.do(f"use({code.names.mask})")
    assert body_of(code) == "lane, mask = 1, 2\nmask_ends = mask + lane\ntotal = mask_ends\nuse(mask)\n"


def test_a_variable_ends_with_its_scope():
    code = Builder()
    with code.scope("_ends"):
        code.let(mask="1")
    with pytest.raises(KeyError, match="mask"):
        code.names["mask"]


def test_empty_branches_and_loops_are_left_out():
    code = Builder()
    with code.when("x"), code.loop("step", 0, "x", 1), code.unrolled("u", 4):
        pass
    with code.when(None), code.unrolled("u", 2):
        code.barrier("why")
    assert body_of(code) == "for u in tl.static_range(2):\n    tl.debug_barrier()  # why\n"


@pytest.mark.parametrize(("constant", "branches"), [(True, 1), (False, 2)])
def test_only_a_constant_condition_is_shared_with_the_branch_before(constant, branches):
    code = Builder()
    for value in "01":
        with code.when("x", constant):
            code.let(x=value)
    assert body_of(code).count("if x:") == branches
    assert [line.strip() for line in body_of(code).splitlines() if "=" in line] == ["x = 0", "x = 1"]


def test_a_tuple_of_one_stays_a_tuple():
    code = Builder()
    code.assign(["total"], "x")
    source = printed("", [Function("f", [["x"]], code.body, returns=["total"])])
    assert source.endswith("    total, = x\n    return total,\n")
