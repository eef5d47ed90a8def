"""The time that the backend takes to find and lower regions, in a Llama of each depth. Needs no GPU.

python benchmarks/fuser_time.py [LAYERS ...]

It times only the fuser's own steps, forward and backward. Dynamo, autograd and Inductor take far longer.
"""

import sys
import time
from collections import Counter

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import schedulers
from schedulers import fuser
from schedulers.fuser import hooks
from shmoo.measure.garbage import collector_paused

DEPTHS = (4, 40)
WIDTHS = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
BATCH, TOKENS = 4, 2048

totals = Counter()


def timed(function):
    def run(graph, settings):
        totals["nodes"] += len(graph.nodes) if function.__name__ == "rewrite" else 0
        with collector_paused():  # a collection walks all that torch has traced
            start = time.process_time()
            try:
                return function(graph, settings)
            finally:
                totals["seconds"] += time.process_time() - start

    return run


def measure(layers):
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, use_cache=False, **WIDTHS)).bfloat16()
        tokens = torch.zeros(BATCH, TOKENS, dtype=torch.int64)
    totals.clear()
    with fuser.report() as report:
        schedulers.capture(model, tokens)
    return len(report.decisions)


def main():
    hooks.respell, hooks.rewrite = timed(hooks.respell), timed(hooks.rewrite)
    measure(2)  # plans are remembered, so the first model alone would pay for them
    print(f"first, with planning: {totals['seconds']:.2f} s")
    print("layers   nodes  decisions  seconds  ms a layer")
    for layers in map(int, sys.argv[1:] or DEPTHS):
        decisions, seconds = measure(layers), totals["seconds"]
        print(f"{layers:6} {totals['nodes']:7} {decisions:10} {seconds:8.2f} {1e3 * seconds / layers:11.1f}")


if __name__ == "__main__":
    main()
