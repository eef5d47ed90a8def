"""The live card as a `Device`."""

from functools import cache
from typing import Any

import torch

from heuristics import Costs, Device
from schedulers.files import profile_path

# torch does not report how many blocks an SM holds. These are the limits of CUDA's `cuda_occupancy.h`:
# one for each major version of the compute capability, and the minor versions that differ from it.
_BLOCKS_PER_SM = {7: 32, 8: 16, 9: 32, 10: 32, 11: 32, 12: 24}
_OTHER_BLOCKS_PER_SM = {(7, 5): 16, (8, 0): 32, (8, 9): 24, (10, 1): 24, (11, 0): 24}


def probe_device(device: torch.device | str | int | None = None) -> Device:
    """Describe a GPU of this machine, by default the current one, with the costs of its profile."""
    if not torch.cuda.is_available() or torch.version.cuda is None:
        raise RuntimeError('there is no CUDA GPU to probe: use a built-in one, such as Device.named("h100")')
    chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device or "cuda")
    if chosen.type != "cuda":
        raise ValueError(f"{chosen} is not a CUDA device")
    return _probe(torch.cuda.current_device() if chosen.index is None else chosen.index)


@cache
def _probe(index: int) -> Device:
    card: Any = torch.cuda.get_device_properties(index)
    capability = (card.major, card.minor)
    blocks = _OTHER_BLOCKS_PER_SM.get(capability) or _BLOCKS_PER_SM.get(card.major, Device.max_blocks_per_sm)
    return Device(
        name=card.name,
        compute_capability=capability,
        sm_count=card.multi_processor_count,
        l2_bytes=card.L2_cache_size,
        max_threads_per_sm=card.max_threads_per_multi_processor,
        max_blocks_per_sm=blocks,
        registers_per_sm=card.regs_per_multiprocessor,
        shared_memory_per_sm=card.shared_memory_per_multiprocessor,
        # The clock is in kHz, and both of its edges move data. A card that shares the host's memory has none.
        dram_bandwidth=card.memory_clock_rate * 2000 * card.memory_bus_width // 8 or Device.dram_bandwidth,
        costs=_costs(card.name),
    )


def _costs(card: str) -> Costs:
    try:
        path = profile_path(card)
        calibrated = path.exists()
    except (OSError, RuntimeError):  # a missing or unreadable home
        calibrated = False
    return Device.load(path).costs if calibrated else Costs()
