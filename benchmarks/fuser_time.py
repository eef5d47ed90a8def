"""The time that the backend's own stages take, as a graph grows. Needs no GPU.

python benchmarks/fuser_time.py

It compiles a Llama at two depths, and a function with few and with many reductions of one input. Dynamo,
autograd and Inductor take far longer, and are not timed.
"""

import argparse
import time
from unittest import mock

import torch
from rich.table import Table
from transformers import LlamaConfig, LlamaForCausalLM

import schedulers
from schedulers.fuser import pipeline
from schedulers.measuring.garbage import collector_paused
from shmoo.terminal import console

WIDTHS = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
BATCH, TOKENS = 4, 2048


def llama(layers):
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, use_cache=False, **WIDTHS)).bfloat16()
        return model, torch.zeros(BATCH, TOKENS, dtype=torch.int64)


def siblings(count):
    def function(x):
        return [(x + number).sin().sum(1) for number in range(1, count + 1)]

    return function, torch.empty(BATCH, 1 << 20, device="meta")


def seconds(function, *inputs):
    run, spent = pipeline.run, []

    def timed(stages, visit):
        with collector_paused():  # a collection walks all that torch has traced
            start = time.process_time()
            changes = run(stages, visit)
            spent.append(time.process_time() - start)
        return changes

    with mock.patch.object(pipeline, "run", timed):
        schedulers.capture(function, *inputs)
    return sum(spent)


def main():
    table = Table("Graph", "Count", "Seconds", "Ten times the count", "Ratio", box=None)
    seconds(*llama(2))  # plans are remembered, so the first model alone would pay for them
    for name, make, count in (("layers of a Llama", llama, 4), ("sibling reductions", siblings, 50)):
        few, many = seconds(*make(count)), seconds(*make(10 * count))
        table.add_row(name, str(count), f"{few:.2f}", f"{many:.2f}", f"{many / few:.1f}")
    console().print(table)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    main()
