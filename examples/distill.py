"""Distil a teacher into a smaller student, in plain torch. The loss needs no kernel of its own.

python examples/distill.py                                                   # tiny
python examples/distill.py --vocabulary 151936 --width 1024 --tokens 8192    # on a GPU
"""

import argparse

import torch
from torch import nn
from torch.nn import functional as F

import schedulers

TEMPERATURE = 2.0

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--vocabulary", type=int, default=101)
parser.add_argument("--width", type=int, default=32, help="the student's; the teacher has twice that")
parser.add_argument("--tokens", type=int, default=256, help="in a batch")
parser.add_argument("--steps", type=int, default=30)
arguments = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"

schedulers.enable()  # the one line


def language_model(width):
    """It guesses the next token from the last one alone. Put your own models here."""
    layers = nn.Embedding(arguments.vocabulary, width), nn.RMSNorm(width)
    return nn.Sequential(*layers, nn.Linear(width, arguments.vocabulary, bias=False)).to(device)


torch.manual_seed(0)
teacher, student = language_model(2 * arguments.width).requires_grad_(False), language_model(arguments.width)
optimizer = torch.optim.AdamW(student.parameters(), lr=0.3 / arguments.width)


@torch.compile
def loss_of(tokens):
    """Compile the loss with the models, and return nothing else. Then the logits need not be kept."""
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        guess, target = (F.log_softmax(m(tokens).float() / TEMPERATURE, dim=-1) for m in (student, teacher))
    return F.kl_div(guess, target, reduction="batchmean", log_target=True) * TEMPERATURE**2


for step in range(1, arguments.steps + 1):
    loss = loss_of(torch.randint(arguments.vocabulary, (arguments.tokens,), device=device))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0:
        print(f"step {step}: loss {loss.item():.4f}")
