"""A user's own model, from a Python file that defines `make_model`, `make_inputs` and perhaps `loss`."""

import sys
from collections.abc import Iterator, Mapping
from importlib import util
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from shmoo.backend_bench.training.trainable import Trainable

# torch.compile finds a function's globals by its module's name, so the file is imported, and not just run.
MODULE_NAME = "shmoo_model_file"


def read_model(path: Path, batch: int) -> Trainable:
    module = _imported(path)

    def call(name: str, *arguments: Any) -> Any:
        if not callable(function := getattr(module, name, None)):
            raise ValueError(
                f"{path} defines no function {name}: it needs make_model() and make_inputs(batch)"
            )
        try:
            return function(*arguments)
        except Exception as error:
            raise ValueError(f"{name} in {path} failed with {type(error).__name__}: {error}") from error

    def data() -> list[Tensor]:
        made = call("make_inputs", batch)
        inputs = list(made) if isinstance(made, list | tuple) else [made]
        if wrong := [type(value).__name__ for value in inputs if not isinstance(value, Tensor)]:
            raise ValueError(f"make_inputs in {path} must return a tensor or a tuple of them, not {wrong[0]}")
        return inputs

    def run(forward: Any, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        outputs = forward(*inputs)
        if (first := next(_floats(outputs), None)) is None:
            raise ValueError(f"the model in {path} returns no floating-point tensor")
        loss = call("loss", outputs) if hasattr(module, "loss") else first.float().square().mean()
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise ValueError(f"loss in {path} must return a tensor of one element")
        return first, loss

    if not isinstance(model := call("make_model"), nn.Module):
        raise ValueError(f"make_model in {path} must return a torch.nn.Module, not {type(model).__name__}")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError(f"the model in {path} has no parameter to train")
    return Trainable(model, data, run)


def _imported(path: Path) -> ModuleType:
    spec = util.spec_from_file_location(MODULE_NAME, path.absolute())
    if not path.is_file() or spec is None or spec.loader is None:
        raise ValueError(f"cannot read a model from {path}: there is no such file")
    module = sys.modules[MODULE_NAME] = util.module_from_spec(spec)
    sys.path.insert(0, str(path.absolute().parent))  # as for a script
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise ValueError(f"{path} failed with {type(error).__name__}: {error}") from error
    return module


def _floats(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor) and value.is_floating_point():
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _floats(part)
