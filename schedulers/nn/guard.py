"""Stops a converter from rebuilding a norm, or folding it into another layer, without its activation.

Converters offer no hook. But each reads a setting of the old module, in a function that also takes its
tensors. So a read of a setting looks at the names in the function that makes it.

Two tools take only torch's classes: fx's `optimization.fuse` leaves ours, and `fuse_modules` refuses them.
"""

import sys
from typing import Any

import torch

# For each setting, the sets of names beside which a read of it means that the norm is being taken apart.
_TAKEN_APART = {
    "eps": ({"weight"}, {"running_var"}, {"state_dict"}),
    "num_features": ({"weight", "bias", "running_mean", "running_var"},),
}


class Guarded(torch.nn.Module):
    """A setting is stored twice: torch's `repr` reads it from `vars`, and our own code reads `_name`.

    torch.compile would take our read of the first for the property again.
    """

    activation: str | None = None
    _eps: Any

    def _activation_name(self) -> str | None:
        return self.activation

    def _check_reader(self, setting: str) -> None:
        if torch.compiler.is_compiling() or not (activation := self._activation_name()):
            return
        frame = sys._getframe(2)
        reader, names = frame.f_code, set(frame.f_code.co_names)
        if not any(names >= parts for parts in _TAKEN_APART[setting]):
            return
        # The norm's own methods know of the activation, and so does a function that names it.
        if frame.f_locals.get("self") is self or names & {"activation", activation.partition("(")[0]}:
            return
        instead = "move the activation out of the norm first, into a module of its own"
        if "sync" in reader.co_name:
            instead = "use schedulers.nn.convert_sync_batchnorm in its place"
        raise TypeError(
            f"{reader.co_qualname} would drop the activation of a schedulers.nn.{type(self).__name__}, "
            f"since it takes the norm's {setting} and tensors but never reads its `activation`: {instead}"
        )

    @property
    def eps(self) -> Any:
        self._check_reader("eps")
        return self._eps

    @eps.setter
    def eps(self, eps: float | None) -> None:
        vars(self).update(eps=eps, _eps=eps)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for setting in _TAKEN_APART.keys() & state.keys():  # a module of torch's has each only once
            setattr(self, setting, state[setting])


class GuardedChannels(Guarded):
    """For the norms that have `num_features`. Some converters copy that and leave `eps` at its default."""

    _num_features: int

    @property
    def num_features(self) -> int:
        self._check_reader("num_features")
        return self._num_features

    @num_features.setter
    def num_features(self, channels: int) -> None:
        vars(self).update(num_features=channels, _num_features=channels)
