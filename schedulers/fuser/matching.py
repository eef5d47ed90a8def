"""Find a normalization, and the residual add and activation that can go with it."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Node

from schedulers import formulas
from schedulers.fuser.nodes import arguments_of, is_in_place, name_of, tensor_of
from schedulers.ops.tensors import DTYPES
from schedulers.torch_internals import example_of, is_plain_fake, surely_equal

_CHANNEL_ARGUMENTS = "input running_mean running_var weight bias training momentum eps"
# Those of torch.nn.functional. The builtins of the same names take the running statistics second.
_SIGNATURES = {
    "batch_norm": _CHANNEL_ARGUMENTS,
    "instance_norm": _CHANNEL_ARGUMENTS,
    "group_norm": "input num_groups weight bias eps",
    "layer_norm": "input normalized_shape weight bias eps",
    "rms_norm": "input normalized_shape weight eps",
}
_BUILTIN_CHANNEL_ARGUMENTS = "input weight bias running_mean running_var training momentum eps"


@dataclass
class Chain:
    """activation(norm(input) + residual). Each of its nodes is the only user of the one before."""

    op: str
    arguments: dict[str, Any]
    nodes: list[Node]
    residual: Node | None = None
    activation: str | None = None
    note: str = ""  # why it goes no further, where it might have

    @property
    def last(self) -> Node:
        return self.nodes[-1]

    @property
    def fused(self) -> tuple[str, ...]:
        return ("add",) * (self.residual is not None) + ((self.activation,) if self.activation else ())

    def tensor(self, name: str) -> Tensor | None:
        return tensor_of(self.residual if name == "residual" else self.arguments.get(name))

    @property
    def x(self) -> Tensor:
        x: Tensor = example_of(self.arguments["input"])
        return x

    @property
    def y(self) -> Tensor:
        y: Tensor = example_of(self.last)
        return y


def norm_at(node: Node) -> Chain | None:
    op, home = name_of(node), getattr(node.target, "__module__", "")
    if op not in _SIGNATURES or home not in ("torch", "torch.nn.functional"):
        return None
    builtin = home == "torch" and _SIGNATURES[op] == _CHANNEL_ARGUMENTS
    given = arguments_of(node, (_BUILTIN_CHANNEL_ARGUMENTS if builtin else _SIGNATURES[op]).split())
    if tensor_of(node) is None or tensor_of(given.get("input")) is None:
        return None
    defaults = {"training": given.get("use_input_stats", op != "batch_norm"), "momentum": 0.1}
    return Chain(op, defaults | {"eps": None if op == "rms_norm" else 1e-5} | given, [node])


def extend(chain: Chain) -> None:
    """Takes in an add and then an activation, as far as that changes no result."""
    user = _next(chain)
    if user is not None and name_of(user) == "add":
        residual = _other_addend(user, chain.last)
        if obstacle := _obstacle_to_add(chain, user, residual) or _obstacle_to_moving(chain, user):
            chain.note = f"the add is left: {obstacle}"
            return
        chain.nodes.append(user)
        chain.residual = residual
        user = _next(chain)
    if user is not None and (activation := _activation(user)):
        if obstacle := _obstacle_to_moving(chain, user):
            chain.note = f"the {activation} is left: {obstacle}"
            return
        chain.nodes.append(user)
        chain.activation = activation
        _follow_writes(user)


def _next(chain: Chain) -> Node | None:
    _follow_writes(chain.last)
    users = list(chain.last.users)
    if len(users) == 1:
        return users[0]
    if wanted := [
        user for user in users if _activation(user) or (name_of(user) == "add" and not chain.fused)
    ]:
        chain.note = f"the {name_of(wanted[0])} is left: its input has another user"
    return None


def _follow_writes(node: Node) -> None:
    """After `y.relu_()` as a statement, later users still name `y`. Make them name the write."""
    writes = [user for user in node.users if is_in_place(user) and user.args[0] is node]
    if writes:
        first = min(writes)
        for user in [user for user in node.users if user > first]:
            user.replace_input_with(node, first)


def _activation(node: Node) -> str | None:
    name = name_of(node)
    if name == "hardtanh":  # as nn.ReLU6 calls it
        bounds = arguments_of(node, ("input", "min_val", "max_val"))
        name = "relu6" if (bounds.get("min_val"), bounds.get("max_val")) == (0, 6) else name
    exact = node.kwargs.get("approximate", "none") == "none" and "out" not in node.kwargs
    return name if name in formulas.ACTIVATIONS and exact and tensor_of(node) is not None else None


def _other_addend(add: Node, known: Node) -> Any:
    given = arguments_of(add, ("input", "other"))
    return given["other"] if given["input"] is known else given["input"]


def _obstacle_to_add(chain: Chain, add: Node, residual: Any) -> str | None:
    other, x = tensor_of(residual), chain.x
    if other is None or not surely_equal(other.shape, x.shape) or other.device != x.device:
        return "its other term is no tensor of the same shape"
    if other.dtype not in DTYPES or not is_plain_fake(other) or residual is chain.last:
        return "its other term is no residual"
    if len(add.args) > 2 or add.kwargs.get("alpha", 1) != 1 or "out" in add.kwargs:
        return "it has `alpha` or `out`"
    if is_in_place(add) and add.args[0] is residual:
        return "it writes into the residual"
    if len(residual.users) == 1 and name_of(residual) in (*_SIGNATURES, "fused_norm"):
        return "Inductor applies both normalizations inside it, and so stores neither"
    return None


def _obstacle_to_moving(chain: Chain, user: Node) -> str | None:
    """The fused op runs where `user` is, so nothing on the way there may touch what the chain does."""
    names = ("input", "weight", "bias", "residual", "running_mean", "running_var")
    held = [tensor.untyped_storage() for name in names if (tensor := chain.tensor(name)) is not None]
    node = chain.last.next
    while node is not user:
        if node.op.startswith("call") and not node.users and example_of(node) is None:
            return f"{node.name} comes between, and may have side effects"
        for given in [t for t in map(tensor_of, node.all_input_nodes) if t is not None]:
            if not is_plain_fake(given) or any(given.untyped_storage() is storage for storage in held):
                return f"{node.name} comes between, and may change or read the norm's tensors"
        node = node.next
    return None
