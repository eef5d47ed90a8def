"""With `batch_invariant`, only a pick's grid follows the size of the batch."""

from dataclasses import replace

import pytest

from heuristics import Device, Problem, check, explain, schedule

H100 = Device.named("h100")
BATCHES = (1, 2, 7, 131, 512, 8192, 100_000)
ROW_OPS = ("softmax", "log_softmax_backward", "layer_norm", "rms_norm_backward", "logsumexp", "sum", "argmax")


def kernels(device, op, sample, dtype, **options):
    found = set()
    for batch in BATCHES:
        problem = Problem.of(op, (batch, *sample), dtype, **options)
        params = schedule(problem, device, batch_invariant=True)
        check(problem, device, params)
        found.add(replace(params, entrances=1))
    return found


@pytest.mark.parametrize("card", ["h100", "a100", "t4"])
@pytest.mark.parametrize("op", ROW_OPS)
def test_rows_get_one_kernel(card, op):
    for width in (3, 64, 197, 770, 4096, 12_288, 50_257, 151_936, 1_000_000):
        for dtype in ("bfloat16", "float32"):
            assert len(kernels(Device.named(card), op, (width,), dtype, dims=1)) == 1, (width, dtype)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("sample", [(320, 64, 64), (96, 7, 7), (64, 56, 56)])
def test_images_get_one_kernel(layout, sample):
    (params,) = kernels(H100, "group_norm", sample, "float16", layout=layout, groups=32)
    assert not params.grouped or sample[0] % params.tile_width == 0
    for op, options in [("instance_norm", {}), ("mean", {"dims": (2, 3)}), ("softmax", {"dims": 1})]:
        assert len(kernels(H100, op, sample, "float16", layout=layout, **options)) == 1


def test_it_avoids_what_follows_a_rows_address():
    for width, field in [(197, "staged"), (50_257, "peeled")]:
        problem = Problem.of("softmax", (32_768, width), "float16")
        assert getattr(schedule(problem, H100), field)
        assert not getattr(schedule(problem, H100, batch_invariant=True), field)
        with pytest.raises(ValueError, match=f"with {field}=True, a result's bits would depend on its batch"):
            schedule(problem, H100, batch_invariant=True, **{field: True})


def test_it_is_explained_and_checked():
    problem = Problem.of("softmax", (3, 4096), "float16")
    assert "in a batch of 2,048" in str(explain(problem, H100, batch_invariant=True))
    assert schedule(problem, H100, batch_invariant=False) == schedule(problem, H100)
    with pytest.raises(ValueError, match="batch_invariant must be True or False"):
        schedule(problem, H100, batch_invariant=1)
