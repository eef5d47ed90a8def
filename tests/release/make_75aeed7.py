"""Made the files in `stored/75aeed7`, with that commit. They are never made again with later code.

    TRITON_INTERPRET=1 PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/release/make_75aeed7.py STEP...

The fusions here are spelled as that release took them, and a later one may refuse them or read them in
another way. What was saved must keep its meaning all the same. The step `program` ran under torch 2.11, the
oldest that is supported. The sweep is on the made-up card of the release's tests, so its times are no GPU's.
"""

import io
import json
import lzma
import os
import sys
import tempfile
from pathlib import Path

import subjects
import torch

import schedulers
import shmoo
from heuristics import Device
from schedulers import Fusion, index, rand, scalar, tensor, where
from tests.shmoo.tuning import fake

STORED = Path(__file__).parent / "stored" / "75aeed7"


def cases():
    """Each is a fusion, what its run takes, and the axes that its plan takes."""
    torch.manual_seed(0)
    x, w, t, k = map(tensor, "xwtk")
    rows, square, vector = torch.randn(4, 12), torch.randn(3, 3), torch.randn(12)
    whole, places = torch.randint(-9, 10, (4, 12)), torch.tensor([2, 0, 1])
    last = {"dims": -1}

    yield Fusion("sum_of_set_0", y=x.sum(0)), {"x": square}, last
    yield (
        Fusion("rolled_vector", still=x * w.roll(1, 0), moved=x * w.roll(1, 1), back=x * w.roll(-2, -1)),
        {"x": rows, "w": vector},
        {},
    )
    yield (
        Fusion("rolled_rows", y=(x.roll(6, 1) * w).softmax(), z=x.roll(1, 0)),
        {"x": rows, "w": vector},
        last,
    )
    yield (
        Fusion("float_count", count=(x > 0).sum(), exact=(x > 0).to("bool").sum()),
        {"x": torch.ones(2, 1001).bfloat16()},
        last,
    )
    flag = x > 0
    yield (
        Fusion(
            "float_flags",
            flag=flag,
            both=flag + (x > 1),
            less=flag - (x > 1),
            minus=-flag,
            twice=flag * 2,
            chosen=where(flag, 1, 0),
            joined=flag & (x < 1),
            negated=~flag,
            peak=flag.amax(),
            share=flag.mean(),
            met=flag * k,
            one=x**0,
        ),
        {"x": rows.half(), "k": whole.int()},
        last,
    )
    yield (
        Fusion(
            "repeated_results",
            total=x.logsumexp().sum(),
            mean=x.logsumexp().mean(),
            product=x.amax().prod(),
            at=x.amax().argmax(),
            spread=x.sum().logsumexp(),
        ),
        {"x": square},
        last,
    )
    yield (
        Fusion("repeated_inputs", total=w.sum(), picked=x.gather(1, t).sum(), peak=x.amax()),
        {"x": square, "w": torch.randn(3, 1), "t": places[:, None]},
        last,
    )
    yield Fusion("gather_by_a_vector", y=x.gather(1, t)), {"x": square, "t": places}, {}
    yield Fusion("gather_of_a_vector", y=x + w.gather(1, t)), {"x": square, "w": vector, "t": places}, {}
    yield (
        Fusion("embedding", y=w.gather(0, t).softmax(), first=w.gather(0, 1)),
        {"w": rows, "t": places[:, None]},
        last,
    )
    yield Fusion("flip", y=x.gather(1, 11 - index(1)) + x), {"x": rows}, {}
    yield (
        Fusion("fp64_neighbours", share=(x > 0.1).to("float64").mean(), kept=((x + 1e8) - 1e8)),
        {"x": torch.full((2, 8), 0.1)},
        last,
    )
    yield (
        Fusion("fp64_tensor", y=((x + 1e8) - 1e8) * w, over=(x > 0.1).to("int64").sum()),
        {"x": torch.full((2, 12), 0.1), "w": vector.double()},
        last,
    )
    large = torch.tensor([[1e5, -1e5, 500.0, -500.0, float("inf"), float("nan"), 1.5, 0.0]])
    yield (
        Fusion("float8_casts", e5=x.to("float8_e5m2"), e4=x.to("float8_e4m3fn"), y=x.to("float8_e5m2") * 1.0),
        {"x": large},
        {},
    )
    yield (
        Fusion("float8_store", y=x * 2),
        {"x": large, "y": torch.zeros(1, 8).to(torch.float8_e5m2)},
        {},
    )
    powers = (k - k.amax()).exp()
    yield (
        Fusion("integer_softmax", written=powers / powers.sum(), called=k.softmax()),
        {"k": torch.tensor([[2**40, 2**40 + 1], [1, 2]])},
        last,
    )
    yield (
        Fusion("integer_powers", own=(k**k).sum(), cube=(k**3).sum(), high=k**33, base=2**k),
        {"k": torch.full((2, 16), 11)},
        last,
    )
    yield (
        Fusion(
            "integers",
            wrapped=k * 100,
            floored=k // 4,
            rest=k % 4,
            bits=(k ^ 5) | 8,
            total=k.sum(),
            mean=k.mean(),
            half=k / 2,
            least=k.amin(),
            at=k.argmin(),
            some=(k > 8).any(),
            count=(k > 0).sum(),
            shifted=k + scalar("by", integer=True),
        ),
        {"k": whole.to(torch.int8), "by": 3},
        last,
    )
    yield (
        Fusion("casts", y=(x.to("bfloat16") * w).to("float16"), cut=(x * 4).to("int32"), plain=x * w),
        {"x": rows, "w": vector.bfloat16()},
        {},
    )
    yield (
        Fusion("places", y=where(index(1) <= index(0), x, -float("inf")).softmax(), flat=index(0, 1) + 0 * k),
        {"x": rows, "k": whole},
        last,
    )
    draws = rand(scalar("seed", integer=True), index(0, 1))
    yield Fusion("dropout", y=where(draws >= 0.5, x * 2, 0), draws=draws + 0 * x), {"x": rows, "seed": 7}, {}
    yield (
        Fusion("second_sums", columns=x.softmax().sum(1), loss=x.logsumexp().sum(axis_set=2) / 4),
        {"x": rows.view(2, 2, 12)},
        {"dims": 2, "second_dims": [(1,), (0, 1)]},
    )
    yield (
        Fusion("repeated_second_sum", total=x.logsumexp().sum(axis_set=1)),
        {"x": square},
        {"dims": 1, "second_dims": (0, 1)},
    )
    mean = x.mean()
    yield (
        Fusion("written_variance", mean=mean, var=((x - mean) * (x - mean)).mean()),
        {"x": rows * 0.01 + 100},
        last,
    )
    yield (
        Fusion("in_place", w=w * 0.5 + x.mean() * scalar("momentum")),
        {"x": rows, "w": vector, "momentum": 0.25},
        {"dims": 0},
    )


def planned(fusion, given, axes):
    tensors = {name: value for name, value in given.items() if isinstance(value, torch.Tensor)}
    return schedulers.plan(fusion, tensors, **axes)


def as_data(values):
    return {
        name: [str(v.dtype).removeprefix("torch."), (v.double() if v.is_floating_point() else v).tolist()]
        if isinstance(v, torch.Tensor)
        else v
        for name, v in values.items()
    }


def compress(name, text):
    (STORED / name).write_bytes(lzma.compress(text.encode()))


def runs():
    found = {}
    for fusion, given, axes in cases():
        before = as_data(given)
        found[fusion.name] = {"given": before, "gave": as_data(planned(fusion, given, axes).run(**given))}
    compress("runs.json.xz", json.dumps(found))


def sweep():
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"FAKE": folder, "REDUCTION_SCHEDULERS_HOME": folder}
        fake.install()
        fake.Fake(Path(folder)).script(run={"2": "wrong"}, costs={})
        db, card = Path(folder, "results.sqlite"), Device.named("h100")
        plans = [*subjects.plans(card), *subjects.typed_plans(card), *(planned(*case) for case in cases())]
        shmoo.sweep([*subjects.SIZES, *plans], db=db, progress=False)
        (STORED / "results.xz").write_bytes(lzma.compress(db.read_bytes()))
        shmoo.export(db, exported := io.StringIO())
        compress("export.csv.xz", exported.getvalue().replace(str(db), "DB"))
        compress("compare.json.xz", json.dumps(shmoo.compare(db)[0].to_dict()))
        shmoo.save_winners(db, winners := Path(folder, "winners.json"))
        compress("winners.json.xz", winners.read_text())


class Exported(torch.nn.Module):
    """Runs a plan, a loss, two norms with activations, and a sum of integers."""

    def __init__(self, given):
        super().__init__()
        x = tensor("x") * scalar("scale")
        old = {"rows": x.sum(0), "total": x.logsumexp().sum(), "count": (x > 0).sum()}
        self.plan = planned(Fusion("old_spellings", **old, y=x.gather(1, tensor("t"))), given, {"dims": -1})
        self.norm = schedulers.nn.BatchNorm1d(3, activation="leaky_relu(0.2)").eval()

    def forward(self, x, t):
        return (
            *self.plan.run(x=x, t=t, scale=0.5).values(),
            schedulers.functional.cross_entropy(self.norm(x, residual=x * x), t, label_smoothing=0.1),
            schedulers.functional.group_norm(x, 1, activation="silu"),
            schedulers.functional.sum(t),
        )


def program():
    given = {"x": torch.linspace(-2, 3, 9).view(3, 3), "t": torch.tensor([2, 0, 1])}
    model = Exported(given)
    exported = torch.export.export(model, tuple(given.values()))
    for node in exported.graph.nodes:
        for key in ("stack_trace", "nn_module_stack"):  # they name this machine's folders and this file
            node.meta.pop(key, None)
    torch.export.save(exported, STORED / "program.pt2")
    gave = dict(enumerate(result.detach() for result in model(**given)))
    compress("program.json.xz", json.dumps({"given": as_data(given), "gave": as_data(gave)}))
    torch.save(model.norm, STORED / "module.pt")
    # A backward is in no exported program.
    ops = sorted(name for name in torch.ops.schedulers if not name.endswith("backward"))
    schemas = {name: str(getattr(torch.ops.schedulers, name).default._schema) for name in ops}
    compress("ops.json.xz", json.dumps(schemas))


if __name__ == "__main__":
    for step in sys.argv[1:]:
        {"runs": runs, "sweep": sweep, "program": program}[step]()
