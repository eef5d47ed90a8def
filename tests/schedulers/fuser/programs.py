"""Random torch programs, as source text, so that one that fails can be read and run again."""

import math

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.conftest import DEVICE

EXTENTS = (1, 2, 2, 3, 4, 4, 5, 6, 8, 12)
MOST_ELEMENTS = 1500

# Each keeps numbers of about 1 at about 1.
UNARY = """-{0}; {0}.abs(); {0}.tanh(); {0}.sigmoid(); {0}.sin(); {0}.erf(); {0}.relu(); F.silu({0});
    F.gelu({0}); F.leaky_relu({0}, 0.2); {0}.clamp(-0.7, 0.9); {0}.tanh().exp(); ({0}.abs() + 1).log();
    ({0} * {0} + 1).rsqrt(); {0}.tanh() ** 3; 0.3 * {0}; {0} + 1; 2 - {0}; {0} / 3; 1 / ({0}.abs() + 1);
    {0}.clone(); {0}.contiguous(); {0}.detach(); {0}.flip(-1); {0}.cumsum(-1); {0} + torch.ones_like({0});
    {0}.to(half); {0}.to(single); {0}.to(half).to(single); {0} * torch.arange({0}.shape[-1], device=device);
    {0} / {0}.shape[0]; torch.cat([-{0}, {0}.cos()], -1); {0}.masked_fill({0} > 0.6, -2.0)"""
BINARY = """{0} + {1}; {0} - {1}; {0} * {1}; {0} + {1}; {0} * {1}; {0} / ({1}.abs() + 1);
    {0}.add({1}, alpha=2); torch.maximum({0}, {1}); torch.where({1} > 0.1, {0}, 0.5); {0} * ({1} < 0.3);
    torch.addcmul({0}, {0}, {1}, value=0.5); torch.where(({0} > 0.2) & ~({1} > 0.4), {0}, {1})"""
# These have no gradient, and may be given whole numbers and truth values.
WHOLE = """{0} > 0.3; {0} // 1 != 1; ({0} * 3).to(torch.int32); ({0} > 0.2).to(torch.uint8);
    {0} * 1.0; {0} * 100;
    {0} + {0}; {0} / 2; {0} * True; ({0} * 2).long() ** 2; torch.logical_not({0}); {0}.to(single) - 0.5"""
REDUCTIONS = """{0}.sum({dims}, {keep}); {0}.sum({dims}, {keep}); {0}.mean({dims}, {keep});
    {0}.mean({dims}, {keep}); {0}.amax({dims}, {keep}); {0}.amin({dims}, {keep}); {0}.sum(); {0}.mean();
    {0}.var({dims}, keepdim={keep}); {0}.var({dims}, correction=0, keepdim={keep}); {0}.max({dim}, {keep})[0];
    {0}.logsumexp({dims}, {keep}); {0}.min({dim}, {keep})[1]; {0}.argmax({dim}, {keep}); {0}.argmax();
    {0}.softmax({dim}); {0}.log_softmax({dim}); F.layer_norm({0}, {0}.shape[{dim}:], eps=0.1);
    {0} - {0}.mean({dims}, True); {0} * ({0}.square().mean({dims}, True) + 0.1).rsqrt();
    {0}.sum({dims}, {keep}, dtype=single); ({0} > 0.8).any({dim}, {keep}); ({0} > 0.1).sum({dims}, {keep});
    ({0}.detach().cos() + 0.3).prod({dim}, {keep}); ({0}.abs() + 0.1).norm(dim={dims}, keepdim={keep});
    {0}.log_softmax({dim}).gather({dim}, {0}.sin().argmax({dim}, True))"""
WHOLE_REDUCTIONS = """{0}.sum({dims}, {keep}); {0}.amax({dims}, {keep}); {0}.amin({dims}, {keep});
    {0}.any({dim}, {keep}); {0}.all({dim}, {keep}); {0}.max({dim}, {keep})[1]; {0} / ({0}.sum() + 0.5)"""

# What follows looks for trouble.
# Ties, infinities, one-hot rows and changes of type.
AWKWARD = """({0} * 2).round() / 2; {0}.clamp(-0.2, 0.2); {0}.masked_fill({0} < -0.4, -math.inf);
    {0}.masked_fill({0} > 1.2, math.inf); F.one_hot({0}.argmax(-1), {0}.shape[-1]).to({0}.dtype) * 5;
    F.one_hot({0}.argmin(-1), {0}.shape[-1]) * {0}; ({0} > 0.1).double(); {0}.double(); {0} * 0 + 0.1;
    ({0} * 0 + 0.1 > 0.1).double() + {0}; ({0}.detach() * 4).round().to(torch.float8_e5m2).to(single);
    torch.stack([{0}, {0}.flip(-1)]); torch.stack([{0}.log_softmax(-1), (-{0}).log_softmax(-1)]).logsumexp(0);
    -((F.one_hot({0}.argmax(-1), {0}.shape[-1]) * 5.0).softmax(-1) * {0}.log_softmax(-1)).sum(-1, True);
    ({0} - {0}.mean(-1, True)).square().mean(-1, True) + {0}.mean(-1, True).clamp(-9, 9)"""
INTEGERS = """{0}.clamp(0, 13) ** {0}.clamp(0, 13); {0} // 3; {0} % 4; {0} * 2**40 + 1; {0} & 6; {0} - 7;
    -{0}; {0}.abs(); {0}.to(torch.int8) * 50; {0}.long() ** 3; 2 ** {0}.clamp(0, 30);
    {0}.to(torch.int16) + {0}; ({0} - {0}.amax(-1, True)).clamp(min=-30).exp();
    torch.maximum({0}, {0}.flip(-1))"""
# A value meets its own reduction. Each is wrong by far if the two are rounded differently.
MEETINGS = """({0}.detach() - {0}.detach().amin({dim}, True)).sqrt().isnan();
    ({0} >= {0}.amax({dim}, True)).any({dim});
    ({0} == {0}.max({dim}, True)[0]).any({dim}, True) * {0}; ({0} > {0}.amax({dim}, True)).flip(-1);
    ({0}.detach().amax({dim}, True) - {0}.detach()).log().isnan().flip(0); {0}.amax({dim}); {0}.min();
    F.pad(({0}.detach() - {0}.detach().amin({dim}, True)).sqrt(), (1, 1)).isnan(); {0}.norm(math.inf, {dim});
    ({0} >= {0}.topk(1, {dim})[0]).any({dim}); ({0}.log_softmax({dim}) <= 0).flip(-1);
    ({0}[:1] * 0).scatter_reduce(0, torch.zeros_like({0}).long(), {0}, "amax", include_self=False)"""
# These end a region, so that their argument is used on both sides of its edge.
EDGES = "F.pad({0}, (1, 1)); {0}.flip(0); {0}.roll(1, -1); {0}.cumsum(0); {0}.repeat_interleave(2, -1)"
# A region works these out before its reduction. `{1}` is an index into the last dimension, of length 3.
MOVES = """torch.cat([{0}, {0}[:1] * 2], 0); torch.cat([{0}[..., 1:], {0}.abs(), -{0}], -1); ({0} * 2)[1:];
    F.pad({0}, (2, -1), value=0.25); F.pad({0} + 1, (0, 0, 1, 1)); ({0} + 1)[..., -2::2]; ({0} - 1)[:, -1];
    ({0} * 2)[..., :-1, :].log_softmax(-1); {0}.roll((1, -2), (0, -1)); {0}[..., {1} - {0}.shape[-1]];
    {0}.index_select(-1, {1}); F.embedding({1}, {0}.flatten(0, -2).T); {0}[{1} * 0, ..., {1}];
    {0}.gather(-1, {1}.expand(*{0}.shape[:-1], 3)); {0}.slice_scatter({0}[1::2] * 2, 0, 1, None, 2);
    {0}[torch.arange(len({0}), device=device), {1}[:1].repeat(len({0})) - 1];
    {0}.gather(-1, {1}[:1].expand(*{0}.shape[:-1], 1)); F.avg_pool2d({0}, 3, 1, 1, count_include_pad=False);
    F.avg_pool2d({0}.relu(), 2, ceil_mode=True); F.avg_pool2d({0}, (3, 2), (2, 3), 1, True);
    F.avg_pool2d({0}, (1, 3), 2, divisor_override=2); F.max_pool2d({0}, 2, 1, 1);
    F.max_pool2d(F.group_norm({0}, 1, eps=0.1).relu(), (3, 2), 2, 1, ceil_mode=True)"""
WRITES = """{0}.relu_(); torch.relu_(input={0}); {0}.mul_(0.5); {0}.add_({0}.detach().mean(-1, True));
    {0}[..., 0] = 0.25; {0}[..., 1:].neg_(); {0}.clamp_(-0.5, 0.5)"""
NORMS = """F.instance_norm({0}, eps=0.1); F.group_norm({0}, 1, eps=0.1); F.group_norm({0}, 2, eps=0.1).relu();
    F.batch_norm({0}, None, None, training=True, eps=0.1).relu_()"""


class Program:
    """`function(half, single)` is the program with those types in its casts."""

    def __init__(self, random, most_steps=10):
        self.random, self.lines, self.inputs = random, [], {}
        self.half = random.choice([torch.float32, torch.float32, torch.float16, torch.bfloat16])
        self.single = random.choice([torch.float32] * 5 + [torch.float64])
        self.generator = torch.Generator().manual_seed(random.randrange(1000))
        self.values, self.unused, self.trains = {}, [], random.random() < 0.7
        shape = [random.choice(EXTENTS) for _ in range(random.choice([1, 2, 2, 3, 3, 4]))]
        shape[random.randrange(len(shape))] = random.choice([3, 4, 6, 8, 17])
        self._input(shape)
        kinds = [self._unary, self._binary, self._binary, self._view, self._move, self._reduction]
        awkward = [self._whole, self._awkward, self._awkward, self._integers, self._meeting, self._edge]
        awkward += [self._norm, self._written, self._checkpointed]
        steps = random.choices([*kinds, *kinds, *awkward], k=random.randint(2, most_steps))
        steps.insert(random.randint(0, min(3, len(steps))), self._reduction)
        for add in steps:
            for _ in range(5):
                if self._add(add(self._pick())):
                    break
        results = [name for name in self.values if name in self.unused or random.random() < 0.1]
        body = [
            *self.lines,
            *self._updates(),
            f"return {', '.join(name for name in results if name not in self.inputs)},",
        ]
        self.source = "\n    ".join([f"def program({', '.join(self.inputs)}):", *body])

    def __repr__(self):
        inputs = [
            f"# {name}: {x.dtype} {list(x.shape)} by {x.stride()} + {x.storage_offset()} {x.requires_grad=}"
            for name, x in self.inputs.items()
        ]
        return "\n".join([f"# half={self.half} single={self.single}", *inputs, self.source])

    def function(self, half, single):
        exec(self.source, names := self._names(half, single))
        return names["program"]

    def _names(self, half, single):
        modules = {"torch": torch, "F": F, "math": math, "checkpoint": checkpoint}
        return modules | {"half": half, "single": single, "device": DEVICE}

    def _add(self, text):
        """An expression, after any statements. Not if torch refuses it, or if it is mostly NaN."""
        *statements, expression = text.split("\n")
        name = f"t{len(self.lines)}"
        lines, names = (
            [*statements, f"{name} = {expression}"],
            self._names(self.half, self.single) | self.values,
        )
        try:
            exec("\n".join(lines), names)
        except (RuntimeError, IndexError, NotImplementedError, ValueError, TypeError, AssertionError):
            return False
        value = names[name]
        if not 0 < value.numel() <= MOST_ELEMENTS or value.isnan().float().mean() > 0.5:
            return False
        self.unused = [*(other for other in self.unused if other not in text), name]
        self.values[name] = value
        self.lines += lines
        return True

    def _updates(self):
        """Statements that write into inputs, as a running mean is updated. The program may have read them."""
        for name, x in () if self.trains else self.inputs.items():
            alike = [
                other for other, t in self.values.items() if t.shape == x.shape and other not in self.inputs
            ]
            if alike and self.random.random() < 0.5:
                yield f"{name}.copy_(0.5 * {name} + {self.random.choice(alike)}.detach())"

    def _input(self, shape):
        """Perhaps permuted, with gaps, and off its alignment."""
        random, rank = self.random, len(shape)
        order = random.sample(range(rank), rank) if random.random() < 0.3 else range(rank)
        strides, length, offset = [0] * rank, random.choice([1] * 7 + [2]), random.choice([0, 0, 0, 1])
        for dim in reversed(order):
            strides[dim], length = length, length * (shape[dim] + random.choice([0] * 7 + [1]))
        memory = torch.randn(length + offset, generator=self.generator)
        memory = (memory * 2).round() / 2 if random.random() < 0.15 else memory  # many ties
        memory = memory.to(DEVICE, random.choice([self.single, self.single, self.half]))
        name = f"x{len(self.inputs)}"
        self.values[name] = memory.as_strided(shape, strides, offset)
        self.inputs[name] = self.values[name].detach().requires_grad_(self.trains and random.random() < 0.8)
        return name

    def _pick(self):
        names = list(self.values)
        return self.random.choice([names[-1], names[-1], self.random.choice(names)])

    def _one_of(self, spellings, *names, **fields):
        return self.random.choice(spellings.split(";")).strip().format(*names, **fields)

    def _unary(self, name):
        return self._one_of(UNARY if self.values[name].is_floating_point() else WHOLE, name)

    def _whole(self, name):
        return self._one_of(WHOLE, name)

    def _awkward(self, name):
        return self._one_of(AWKWARD if self.values[name].is_floating_point() else INTEGERS, name)

    def _integers(self, name):
        is_float = self.values[name].is_floating_point()
        return self._one_of(INTEGERS, f"({name}.nan_to_num().clamp(-3, 3) * 4).long()" if is_float else name)

    def _meeting(self, name):
        return self._one_of(MEETINGS, name, dim=self.random.choice([-1, -1, 0]))

    def _edge(self, name):
        return self._one_of(EDGES, name)

    def _move(self, name):
        """Half of them are reduced at once."""
        index = f"({name}.detach().flatten()[:1].isnan() + torch.arange(3, device=device) % {name}.shape[-1])"
        moved = self._one_of(MOVES, name, f"({index} % {name}.shape[-1])")
        return self._one_of("{0}; {0}; {0}; {0}.softmax(-1); {0}.sum(0); {0} - {0}.mean()", moved)

    def _norm(self, name):
        return self._one_of(NORMS, name)

    def _written(self, name):
        """A value is read, and then overwritten. Both results are used."""
        read = self.random.choice(
            ["h.mean(-1, True)", "F.instance_norm(h, eps=0.1)", "h - h.mean(0)", "h.flip(-1)"]
        )
        return f"h = {name} * 1.5\nread = {read}\n{self._one_of(WRITES, 'h')}\nh + read"

    def _checkpointed(self, name):
        """Backward works it out again."""
        inner = self.random.choice([self._unary, self._reduction, self._reduction, self._meeting])(name)
        outer = self._one_of("{0}; {0}.tanh(); {0} * 0.3; F.silu({0})", f"({inner})")
        return f"checkpoint(lambda {name}: {outer}, {name}, use_reentrant=False)"

    def _binary(self, name):
        random, shape = self.random, self.values[name].shape
        others = [other for other, value in self.values.items() if _broadcasts(shape, value.shape)]
        if len(others) > 1 and random.random() < 0.6:
            other = random.choice([other for other in others if other != name])
        else:
            other = self._input([random.choice([n, n, 1]) for n in shape[random.choice([0, 0, 1, -1]) :]])
        return self._one_of(BINARY, *random.sample([name, other], 2))

    def _view(self, name):
        random, shape = self.random, self.values[name].shape
        if not shape:
            return f"{name}[None]"
        dim = random.randrange(len(shape))
        extent, before = shape[dim], ":, " * dim
        factor = random.choice([n for n in range(1, extent + 1) if extent % n == 0])
        first, second = f"{name}[{before}:{extent // 2}]", f"{name}[{before}{extent // 2}:]"
        return random.choice(
            [
                f"{name}.permute({random.sample(range(len(shape)), len(shape))})",
                f"{name}.transpose({dim}, -1)",
                f"{name}.unflatten({dim}, ({factor}, -1))",
                f"{name}.flatten({dim})",
                f"{name}.reshape(-1, {random.choice([n for n in EXTENTS if math.prod(shape) % n == 0])})",
                f"{name}.unsqueeze({dim})",
                f"{name}.squeeze()",
                f"{name}.unsqueeze({dim}).expand({[*shape[:dim], 3, *shape[dim:]]})",
                f"{name}[{before}{random.choice(['1:', '::2', ':-1', '0'])}]",
                f"{name}.chunk(2, {dim})[{random.randrange(2)}]",
                f"{first} * {second}",
                f"torch.cat([-{second}, {first}], {dim})",
            ]
        )

    def _reduction(self, name):
        random, value = self.random, self.values[name]
        rank = max(1, value.dim())
        dims = tuple(random.sample(range(rank), random.randint(1, max(1, rank - 1))))
        spellings = REDUCTIONS if value.is_floating_point() else WHOLE_REDUCTIONS
        dim, keep = random.choice([-1, dims[0]]), random.random() < 0.6
        return self._one_of(spellings, name, dims=random.choice([dims, dims, -1]), dim=dim, keep=keep)


def _broadcasts(first, second):
    return all(a == b or 1 in (a, b) for a, b in zip(reversed(first), reversed(second), strict=False))
