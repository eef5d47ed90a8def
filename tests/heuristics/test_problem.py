import pytest

from heuristics import Operand, Problem


def axes(problem):
    return [
        ("reduce" if reduced else "keep", n)
        for reduced, n in zip(problem.reduced, problem.extents, strict=True)
    ]


@pytest.mark.parametrize(
    ("op", "shape", "options", "expected"),
    [
        ("batch_norm", (256, 72, 28, 28), {"layout": "channels_last"}, [("reduce", 200704), ("keep", 72)]),
        ("batch_norm", (256, 72, 28, 28), {}, [("reduce", 256), ("keep", 72), ("reduce", 784)]),
        ("batch_norm", (256, 72, 1, 1), {}, [("reduce", 256), ("keep", 72)]),
        ("sum", (4, 5, 6), {"dims": (1,)}, [("keep", 4), ("reduce", 5), ("keep", 6)]),
        ("sum", (4, 5, 6), {"dims": (-1, 1)}, [("keep", 4), ("reduce", 30)]),
        ("sum", (4, 5, 6), {}, [("keep", 1), ("reduce", 120)]),
        ("sum", (4, 6), {"dims": 1, "strides": (1, 4)}, [("reduce", 6), ("keep", 4)]),
        ("sum", (4, 6, 1), {"dims": (0, 2), "strides": (6, 1, 99)}, [("reduce", 4), ("keep", 6)]),
    ],
)
def test_axes_are_sorted_by_stride_and_merged(op, shape, options, expected):
    problem = Problem.of(op, shape, "float16", **options)
    assert axes(problem) == expected
    assert problem.fastest_dim == (expected[-1][0] == "reduce")


def test_sizes_with_the_same_rows_and_channels_are_one_problem():
    a, b = (
        Problem.of("batch_norm", s, "float16", layout="channels_last")
        for s in ((32, 8, 7, 7), (8, 8, 14, 14))
    )
    assert a == b
    assert hash(a) == hash(b)


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "factor"),
    [
        ((64, 160), "float16", {}, 8),
        ((64, 160), "float32", {}, 4),
        ((64, 160), "float64", {}, 2),
        ((64, 160), "float16", {"alignment": 256}, 8),
        ((64, 160), "float16", {"alignment": 4}, 2),
        ((64, 160), "float32", {"alignment": 24}, 2),
        ((64, 24), "float16", {}, 8),
        ((64, 58), "float16", {}, 2),
        ((64, 67), "float16", {}, 1),
        ((64, 160), "float16", {"strides": (164, 1)}, 4),
        ((64, 160), "float16", {"strides": (320, 2)}, 1),
        ((64, 160), "float16", {"strides": (0, 1)}, 8),
        ((64, 160, 1), "float16", {"strides": (160, 1, 7)}, 8),
        ((64, 2, 12), "float16", {}, 8),
        ((3, 160), "float16", {}, 8),
    ],
)
def test_available_vectorization(shape, dtype, options, factor):
    assert Problem.of("sum", shape, dtype, dims=(0,), **options).max_vectorize_factor() == factor


def test_folding_rows_widens_the_access():
    assert Problem.of("sum", (64, 58), "float16", dims=0).max_vectorize_factor(row_fold=4) == 8
    assert Problem.of("sum", (63, 58), "float16", dims=0).max_vectorize_factor(row_fold=4) == 2


@pytest.mark.parametrize(
    ("other", "factor"),
    [
        (Operand("weight", "float32", (0, 1), alignment=4), 8),
        (Operand("scale", "float32", (1, 0)), 8),
        (Operand("y", "float32", (160, 1), output=True), 4),
        (Operand("residual", "float16", (160, 1), alignment=8), 4),
    ],
)
def test_only_full_size_operands_narrow_the_access(other, factor):
    assert (
        Problem.fused((64, 160), (1,), [Operand("x", "float16", (160, 1)), other]).max_vectorize_factor()
        == factor
    )


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        (("prod", (4,), "float16"), {}, "no op named 'prod'"),
        (("sum", (4, 0), "float16"), {}, "no elements"),
        (("sum", (4.5,), "float16"), {}, "whole numbers"),
        (("var", (4,), "int8"), {}, "var takes .*float64, not int8"),
        (("layer_norm", (4,), "bool"), {}, "not bool"),
        (("sum", (4,), "float8_e5m2"), {}, "integers and bools, not float8"),
        (("sum", (4,), "complex64"), {}, "complex64"),
        (("sum", (4,), "float16"), {"dims": (1,)}, "not all axes"),
        (("sum", (4, 4), "float16"), {"dims": (1, -1)}, "twice"),
        (("sum", (4, 4), "float16"), {"strides": (1,)}, "strides"),
        (("sum", (4, 4), "float16"), {"strides": (4, -1)}, "strides"),
        (("sum", (4, 4), "float32"), {"alignment": 2}, "alignment"),
        (("sum", (4, 4), "float16"), {"layout": "nhwc"}, "layout"),
        (("sum", (4, 4), "float16"), {"layout": "contiguous", "strides": (4, 1)}, "not both"),
        (("batch_norm", (4,), "float16"), {}, "N, C"),
        (("batch_norm", (4, 4), "float16"), {"dims": (1,)}, r"reduces the axes \(0,\)"),
        (("group_norm", (4, 6), "float16"), {}, "needs groups"),
        (("group_norm", (4, 6), "float16"), {"groups": 4}, "divides 6 channels"),
        (("layer_norm", (4, 6), "float16"), {"groups": 2}, "only group norm takes groups"),
    ],
)
def test_bad_input_names_its_cause(arguments, options, cause):
    with pytest.raises(ValueError, match=cause):
        Problem.of(*arguments, **options)
