"""A model, its data and its optimizer. Every process makes the same ones from the same seeds."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shmoo.backend_bench.training.models import trainable_of
from shmoo.backend_bench.training.recipe import Recipe
from shmoo.backend_bench.worker.compiling import stop_dropout
from shmoo.backend_bench.worker.sharing import release
from shmoo.backend_bench.worker.timing import captured

# A few batches of noise, which a model learns by heart, so that the loss moves within 50 steps.
BATCHES = 4
MOMENTUM, MAX_NORM = 0.9, 1.0
# Keeps fp16 gradients from underflowing. It is fixed, so that both sides take every step.
LOSS_SCALE = 256.0
# timm zeroes the last gain of a residual branch, which would zero the gradients that are to be checked.
BRANCH_GAIN = 0.25
# A language model's logits and gradients take gigabytes, and a sample tells their error as well.
MOST_CHECKED = 1 << 23

Snapshot = dict[str, Tensor]


class Trainer:
    """With `mixed`, it is channels-last under autocast. Without, it is plain fp32."""

    def __init__(self, recipe: Recipe, mixed: bool) -> None:
        if recipe.device == "cuda":  # a graph cannot be captured on the default stream
            torch.cuda.set_stream(torch.cuda.Stream())
        torch.manual_seed(0)
        self._trainable = trainable_of(recipe)
        model: Any = self._trainable.model
        _open_branches(model)
        stop_dropout(model)
        for layer in self._trainable.narrow:  # the reference gets the same rounded weights
            for weight in layer.parameters():
                rounded = weight.data.to(getattr(torch, recipe.dtype))
                weight.data = rounded if mixed else rounded.float()
        self._initial = [t.to("cpu", copy=True) for t in _state(model)] if recipe.check else []
        has_volumes = any(tensor.dim() == 5 for tensor in _state(model))
        layout = torch.channels_last if mixed and not has_volumes else torch.contiguous_format
        self.model = model.to(recipe.device, memory_format=layout).train()
        self.forward: Callable[..., Any] = self._trainable.forward
        self.clip: Callable[..., Any] = _clip
        self.recipe, self._mixed = recipe, mixed
        self._batch = [
            t.detach().to(
                recipe.device, copy=True, memory_format=layout if t.dim() == 4 else torch.preserve_format
            )
            for t in self._data(0)
        ]
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        self._optimizer = self._new_optimizer()
        self._graph: torch.cuda.CUDAGraph | None = None
        self._results: dict[str, Tensor] = {}

    def _new_optimizer(self) -> torch.optim.Optimizer:
        rate = self._trainable.learning_rate
        if self._trainable.clips:  # its steps do not depend on the gradients' scale
            return torch.optim.AdamW(self._weights, rate, fused=True, capturable=self.recipe.device == "cuda")
        return torch.optim.SGD(self._weights, rate / LOSS_SCALE, MOMENTUM)

    def _data(self, step: int) -> Sequence[Tensor]:
        torch.manual_seed(step % BATCHES)
        with torch.device(self.recipe.device), torch.no_grad():
            return self._trainable.data()

    def _load(self, step: int) -> None:
        for target, values in zip(self._batch, self._data(step), strict=True):
            target.copy_(values.detach())

    def _compute(self) -> None:
        self._results = {}
        self._optimizer.zero_grad()
        dtype = getattr(torch, self.recipe.dtype)
        with torch.autocast(self.recipe.device, dtype, enabled=self._mixed, cache_enabled=False):
            outputs, loss = self._trainable.run(self.forward, *self._batch)
        (loss * LOSS_SCALE).backward()
        if self._trainable.clips:
            self.clip(self._weights)
        self._optimizer.step()
        self._results = {"loss": loss.detach()} | ({} if outputs is None else {"outputs": outputs.detach()})

    def step(self) -> None:
        if self._graph is None:
            self._compute()
        else:
            self._graph.replay()

    def release(self) -> None:
        """Leaves the GPU's memory to other processes."""
        self._optimizer.state.clear()
        self._drop_step()

    def _drop_step(self) -> None:
        self._results = {}
        self._optimizer.zero_grad()
        release(self.recipe.device)

    def capture(self) -> int:
        """From now on a step is one CUDA graph. Returns the most bytes of tensors that a step holds."""
        self._compute()  # the optimizer's first step is unlike the rest
        self._drop_step()
        torch.cuda.reset_peak_memory_stats()
        self._graph = captured(self._compute)
        return torch.cuda.max_memory_allocated()

    def restart(self) -> None:
        """In place, since a captured step holds the addresses."""
        for tensor, initial in zip(_state(self.model), self._initial, strict=True):
            tensor.copy_(initial)
        for state in self._optimizer.state.values():
            for tensor in state.values():
                tensor.zero_()

    def first_step(self) -> Snapshot:
        """The outputs, gradients and running statistics of one step from the start, each as one vector."""
        self.restart()
        self._load(0)
        self.step()
        buffers = self.model.named_buffers()
        parts = {
            "outputs": [self._results["outputs"]] if "outputs" in self._results else [],
            "gradients": [p.grad / LOSS_SCALE for p in self.model.parameters() if p.grad is not None],
            "statistics": [
                buffer for name, buffer in buffers if name.endswith(("running_mean", "running_var"))
            ],
        }
        return {name: _sample(torch.cat([t.flatten() for t in part])) for name, part in parts.items() if part}

    def losses(self) -> list[float]:
        self.restart()
        losses = []
        for step in range(self.recipe.steps):
            self._load(step)
            self.step()
            losses.append(self._results["loss"].item())
        return losses


def _clip(weights: list[Tensor]) -> None:
    torch.nn.utils.clip_grad_norm_(weights, MAX_NORM * LOSS_SCALE)


def _state(model: torch.nn.Module) -> list[Tensor]:
    return [value for value in model.state_dict().values() if isinstance(value, Tensor)]


def _open_branches(model: torch.nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if name.endswith("weight") and parameter.dim() == 1 and not parameter.any():
            torch.nn.init.constant_(parameter, BRANCH_GAIN)


def _sample(vector: Tensor) -> Tensor:
    """The same elements in every process. A NaN or an infinity anywhere spoils them all."""
    if len(vector) <= MOST_CHECKED:
        return vector.float().cpu()
    random = torch.Generator(vector.device).manual_seed(0)
    chosen = torch.randint(len(vector), (MOST_CHECKED,), generator=random, device=vector.device)
    return (vector[chosen].float() * (1.0 if vector.isfinite().all() else torch.nan)).cpu()
