"""Train an image model under DistributedDataParallel, with one process for each GPU.

torchrun --nproc-per-node 2 examples/image_ddp.py      # tiny; also runs with no GPU
torchrun --nproc-per-node gpu examples/image_ddp.py --width 64 --layers 8 --batch 128 --image-size 112
"""

import argparse
import gc
import os

import torch
from torch import distributed, nn
from torch.nn import functional as F

import schedulers

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--width", type=int, default=8)
parser.add_argument("--layers", type=int, default=1)
parser.add_argument("--batch", type=int, default=16, help="in each process")
parser.add_argument("--image-size", type=int, default=8)
parser.add_argument("--steps", type=int, default=30)
arguments = parser.parse_args()
if "LOCAL_RANK" not in os.environ:
    parser.error("start this with torchrun, as --help shows")

# Before the group is made: this imports parts of torch that would otherwise hold it until Python ends.
schedulers.enable()  # the one line

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
distributed.init_process_group("nccl" if device == "cuda" else "gloo")

torch.manual_seed(distributed.get_rank())  # each process draws its own images, and gets the first's weights
width, model = arguments.width, nn.Sequential()
for channels in [3] + [width] * (arguments.layers - 1):
    model.extend([nn.Conv2d(channels, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()])
model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 3)])
model = model.to(device, memory_format=torch.channels_last)
model = torch.compile(nn.parallel.DistributedDataParallel(model))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def next_batch():
    """Noise, in which the label's colour is brighter. Put your own data here."""
    labels = torch.randint(3, (arguments.batch,), device=device)
    noise = torch.randn(arguments.batch, 3, arguments.image_size, arguments.image_size, device=device)
    return (noise + F.one_hot(labels, 3)[..., None, None]).to(memory_format=torch.channels_last), labels


for step in range(1, arguments.steps + 1):
    images, labels = next_batch()
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        loss = F.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0 and distributed.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.4f}")
distributed.barrier()
del model, optimizer, loss  # they hold the group, whose threads must end before Python does
torch.compiler.reset()
distributed.destroy_process_group()
gc.collect()
