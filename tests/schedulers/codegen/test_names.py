"""A kernel's variables do not hide its arguments."""

import ast

import torch

from schedulers import Fusion, plan, tensor
from tests.schedulers.support import randn


def test_a_softmax_over_axes_that_lie_apart_keeps_its_divisors():
    x = randn(5, 3, 6, 4, 2)[:, :2]
    planned = plan(Fusion("f", y=tensor("x").logsumexp()), {"x": x}, (0, 1, 3, 4), persistent=False)
    nodes = list(ast.walk(ast.parse(planned.source).body[-1]))
    stored = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    assert not stored & {node.arg for node in nodes if isinstance(node, ast.arg)}
    torch.testing.assert_close(planned.run(x=x)["y"], x.logsumexp((0, 1, 3, 4), keepdim=True))
