"""Which element wins a window, where a ReLU makes ties and the window reaches into the padding."""

from math import inf, nan

import pytest
import torch
from torch.nn import functional as F

from tests.conftest import DEVICE
from tests.schedulers.fuser.support import checked, fast


@pytest.mark.parametrize(
    ("size", "window"),
    [((7, 6), (3, 2, 1, 1, True)), ((1, 5), (3, 1, 1)), ((4, 5), (2, 2, 1))],
    ids=str,
)
def test_it_is_the_one_that_wins_in_torch(size, window):
    seeded, graphs = torch.Generator().manual_seed(0), []
    choices = torch.tensor([-inf, -3, -2, -2, -1, -1, 0, 1, 1, inf, nan])
    x = choices[torch.randint(len(choices), (2, 8, *size), generator=seeded)]
    x = x.to(DEVICE, memory_format=torch.channels_last).requires_grad_()
    checked(lambda x: F.max_pool2d(x.clamp(min=-1), *window).sum(1), x, **fast(graphs))
    assert not [node for node in graphs[0].graph.nodes if "pool" in str(node.target)]
