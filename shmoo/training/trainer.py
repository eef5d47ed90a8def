"""A model, its data and its optimizer. Every process makes the same ones from the same seeds."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shmoo.sizes.models import build_model, check_model_name
from shmoo.training.recipe import Recipe

# A few batches of noise, which a model learns by heart, so that the loss moves within 50 steps.
BATCHES = 4
LEARNING_RATE, MOMENTUM = 0.01, 0.9
# Keeps fp16 gradients from underflowing. It is fixed, so that both sides take every step.
LOSS_SCALE = 256.0
# timm zeroes the last gain of a residual branch, which would zero the gradients that are to be checked.
BRANCH_GAIN = 0.25

Snapshot = dict[str, Tensor]


class Trainer:
    """With `mixed`, it is channels-last under autocast. Without, it is plain fp32."""

    def __init__(self, recipe: Recipe, mixed: bool) -> None:
        check_model_name(recipe.model)
        if recipe.device == "cuda":  # a graph cannot be captured on the default stream
            torch.cuda.set_stream(torch.cuda.Stream())
        torch.manual_seed(0)
        model, image_shape = build_model(recipe.model, recipe.image_size)
        for name, parameter in model.named_parameters():
            if name.endswith("weight") and parameter.dim() == 1 and not parameter.any():
                torch.nn.init.constant_(parameter, BRANCH_GAIN)
        self._initial = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        layout = torch.channels_last if mixed else torch.contiguous_format
        self.model: Any = model.to(recipe.device, memory_format=layout).train()  # type: ignore[call-overload]
        self.forward: Callable[[Tensor], Tensor] = self.model
        self.recipe, self._mixed = recipe, mixed
        self._images = torch.empty(recipe.batch, *image_shape, device=recipe.device, memory_format=layout)
        self._labels = torch.empty(recipe.batch, dtype=torch.int64, device=recipe.device)
        self._optimizer = torch.optim.SGD(self.model.parameters(), LEARNING_RATE / LOSS_SCALE, MOMENTUM)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._load(0)

    def _load(self, step: int) -> None:
        random = torch.Generator(self.recipe.device).manual_seed(step % BATCHES)
        self._images.copy_(torch.randn(self._images.shape, generator=random, device=self.recipe.device))
        self._labels.random_(self.model.num_classes, generator=random)

    def _compute(self) -> None:
        self._optimizer.zero_grad()
        dtype = getattr(torch, self.recipe.dtype)
        with torch.autocast(self.recipe.device, dtype, enabled=self._mixed, cache_enabled=False):
            outputs = self.forward(self._images)
        loss = torch.nn.functional.cross_entropy(outputs.float(), self._labels)
        (loss * LOSS_SCALE).backward()
        self._optimizer.step()
        self._outputs, self._loss = outputs.detach(), loss.detach()

    def step(self) -> None:
        if self._graph is None:
            self._compute()
        else:
            self._graph.replay()

    def release(self) -> None:
        """Leaves the GPU's memory to other processes."""
        self._optimizer.zero_grad()
        if self.recipe.device == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    def capture(self) -> int:
        """From now on a step is one CUDA graph. Returns the most bytes of tensors that a step holds."""
        self._compute()  # the optimizer's first step is unlike the rest
        self.release()
        graph = torch.cuda.CUDAGraph()
        torch.cuda.reset_peak_memory_stats()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            self._compute()
        self._graph = graph
        return torch.cuda.max_memory_allocated()

    def restart(self) -> None:
        """In place, since a captured step holds the addresses."""
        self.model.load_state_dict(self._initial)
        for state in self._optimizer.state.values():
            state["momentum_buffer"].zero_()

    def first_step(self) -> Snapshot:
        """The outputs, gradients and running statistics of one step from the start, each as one vector."""
        self.restart()
        self._load(0)
        self.step()
        buffers = self.model.named_buffers()
        parts = {
            "outputs": [self._outputs],
            "gradients": [p.grad / LOSS_SCALE for p in self.model.parameters() if p.grad is not None],
            "statistics": [
                buffer for name, buffer in buffers if name.endswith(("running_mean", "running_var"))
            ],
        }
        return {
            name: torch.cat([t.flatten() for t in part]).float().cpu() for name, part in parts.items() if part
        }

    def losses(self) -> list[float]:
        self.restart()
        losses = []
        for step in range(self.recipe.steps):
            self._load(step)
            self.step()
            losses.append(self._loss.item())
        return losses
