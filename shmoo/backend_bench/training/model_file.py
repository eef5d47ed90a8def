"""A user's model, from a file that has `make_model`, `make_inputs`, and maybe `make_labels` and `loss`."""

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from importlib import util
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from shmoo.backend_bench.training.trainable import Trainable

# torch.compile finds a function's globals by its module's name, so the file is imported, and not just run.
MODULE_NAME = "shmoo_model_file"


@dataclass(frozen=True)
class _Slot:
    """Stands for a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class _ModelFile:
    def __init__(self, path: Path, batch: int) -> None:
        self._path, self._batch, self._module = path, batch, _imported(path)
        self._form: Any = None
        """A batch with each tensor's shape and type in its place."""
        if hasattr(self._module, "make_labels") and not hasattr(self._module, "loss"):
            raise ValueError(f"{path} defines make_labels, so it needs loss(outputs, labels) too")
        self.model = model = self._call("make_model")
        if not isinstance(model, nn.Module):
            raise ValueError(
                f"make_model in {path} must return a torch.nn.Module, not {type(model).__name__}"
            )
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise ValueError(f"the model in {path} has no parameter to train")

    def _call(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        if not callable(function := getattr(self._module, name, None)):
            raise ValueError(
                f"{self._path} defines no function {name}: it needs make_model() and make_inputs(batch)"
            )
        try:
            return function(*arguments, **keywords)
        except Exception as error:
            raise ValueError(f"{name} in {self._path} failed with {type(error).__name__}: {error}") from error

    def data(self) -> list[Tensor]:
        made = {"make_inputs": self._call("make_inputs", self._batch)}
        if hasattr(self._module, "make_labels"):
            made["make_labels"] = self._call("make_labels", made["make_inputs"])
        for name, value in made.items():
            if not list(_tensors(value)):
                raise ValueError(
                    f"{name} in {self._path} must return a tensor, or a tuple or dict with tensors, "
                    f"but its {type(value).__name__} has none"
                )
        calls = [_arguments(value) for value in made.values()]
        form = _mapped(calls, lambda tensor: _Slot(tuple(tensor.shape), tensor.dtype))
        if self._form is not None and form != self._form:
            raise ValueError(
                f"the batches from {self._path} may differ only in their tensors' values, "
                "since one CUDA graph runs them all. Shapes and other arguments must stay the same"
            )
        self._form = form
        return list(_tensors(calls))

    def loss(self, *tensors: Tensor) -> Tensor:
        remaining = iter(tensors)
        (arguments, keywords), *labels = _mapped(self._form, lambda _: next(remaining))
        outputs = self.model(*arguments, **keywords)
        if hasattr(self._module, "loss"):
            arguments, keywords = labels[0] if labels else ((), {})
            loss = self._call("loss", outputs, *arguments, **keywords)
        else:
            loss = self._usual_loss(outputs)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise ValueError(f"loss in {self._path} must return a tensor of one element")
        return loss

    def _usual_loss(self, outputs: Any) -> Any:
        if isinstance(outputs, Mapping) and outputs.get("loss") is not None:
            return outputs["loss"].mean()
        for tensor in _tensors(outputs):
            if tensor.is_floating_point():
                return tensor.float().square().mean() if tensor.dim() else tensor
        raise ValueError(f"the model in {self._path} returns no floating-point tensor")


def read_model(path: Path, batch: int) -> Trainable:
    file = _ModelFile(path, batch)
    return Trainable(file.model, file.data, loss=file.loss)


def _imported(path: Path) -> ModuleType:
    loader = SourceFileLoader(MODULE_NAME, str(path.absolute()))
    spec = util.spec_from_loader(MODULE_NAME, loader)
    if not path.is_file() or spec is None:
        raise ValueError(f"cannot read a model from {path}: there is no such file")
    module = sys.modules[MODULE_NAME] = util.module_from_spec(spec)
    sys.path.insert(0, str(path.absolute().parent))  # as for a script
    try:
        loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise ValueError(f"{path} failed with {type(error).__name__}: {error}") from error
    return module


def _arguments(made: Any) -> tuple[list[Any], dict[str, Any]]:
    """A dict, alone or at the end of a tuple, holds keywords."""
    values = list(made) if isinstance(made, list | tuple) else [made]
    return (values[:-1], dict(values[-1])) if isinstance(values[-1], Mapping) else (values, {})


def _mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    """With the function applied to each tensor or slot."""
    if isinstance(value, (Tensor, _Slot)):
        return function(value)
    if isinstance(value, Mapping):
        return {name: _mapped(part, function) for name, part in value.items()}
    if isinstance(value, (list, tuple)):
        parts = [_mapped(part, function) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    return value


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(part)
