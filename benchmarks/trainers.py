"""What `schedulers.enable()` alone gains in real trainers: step time, peak memory and the loss.

python benchmarks/trainers.py [--only trainer loss_only lightning lora]

Each trains a Qwen3-0.6B that is cut to six layers, with and without that line. All compile at once, and then
each has the GPU to itself. It needs transformers, accelerate, lightning and peft, and an 80 GB card.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from functools import wraps
from itertools import pairwise
from threading import BrokenBarrierError

import torch
import transformers

import schedulers
from schedulers import fuser
from shmoo.backend_bench.printing import figure
from shmoo.backend_bench.sides import FUSED, SIDES
from shmoo.backend_bench.worker import sharing
from shmoo.pool.cores import usable_cores
from shmoo.results.comparison import ratio
from shmoo.terminal import table_text

# The first step compiles, and the optimizer's state is made in it.
WARM_UP_STEPS = 3
# A few batches of noise, which a model learns by heart, so that the loss moves.
BATCHES = 4
LEARNING_RATE, LORA_LEARNING_RATE, ACCUMULATION = 1e-4, 1e-3, 2
LONGEST_COMPILE_SECONDS = 1200


class Run:
    """One trainer on one side. It notes each step's end, and waits after the warm-up to have the GPU."""

    def __init__(self, options, folder, barrier):

        self.options, self.folder, self.losses = options, folder, []
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.lock, self.turn = sharing.join(f"{folder}/gpu.lock"), ExitStack()
        self._barrier, self._ends = barrier, []
        config = transformers.Qwen3Config(
            vocab_size=options.vocabulary,
            hidden_size=options.width,
            intermediate_size=3 * options.width,
            num_hidden_layers=options.layers,
            num_attention_heads=options.width // 64,
            num_key_value_heads=options.width // 128,
            tie_word_embeddings=True,
            use_cache=False,
        )
        torch.manual_seed(0)
        with torch.device(self.device):
            self.model = transformers.Qwen3ForCausalLM(config)
        sequences = torch.randint(options.vocabulary, (BATCHES * options.batch, options.tokens))
        # Repeated, so that no epoch ends among the timed steps.
        self.dataset = [{"input_ids": each, "labels": each} for each in sequences] * options.steps

    def end_step(self):

        if self.device == "cuda":
            self._ends.append(torch.cuda.Event(enable_timing=True))
            self._ends[-1].record()
        else:
            self._ends.append(None)
        if len(self._ends) == WARM_UP_STEPS:
            torch.cuda.empty_cache()
            self._barrier.wait(LONGEST_COMPILE_SECONDS)
            self.turn.enter_context(self.lock)
            if self.device == "cuda":
                torch.cuda.reset_peak_memory_stats()

    @property
    def is_warm(self):
        return len(self._ends) >= WARM_UP_STEPS

    def figures(self):

        found = {"losses": [float(loss) for loss in self.losses], "ms": None, "MiB": None, "card": "no GPU"}
        if self.device == "cuda":
            steps = [start.elapsed_time(end) for start, end in pairwise(self._ends[WARM_UP_STEPS:])]
            found |= {"ms": statistics.median(steps), "MiB": torch.cuda.max_memory_allocated() / 2**20}
            found["card"] = torch.cuda.get_device_name()
        return found


def trainer(run, learning_rate=LEARNING_RATE, **more):

    class Trainer(transformers.Trainer):
        def training_step(self, *arguments, **keywords):
            run.losses.append(super().training_step(*arguments, **keywords))
            return run.losses[-1]

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            run.end_step()

    settings = transformers.TrainingArguments(
        run.folder,
        torch_compile=True,
        bf16=run.device == "cuda",
        per_device_train_batch_size=run.options.batch,
        max_steps=run.options.steps,
        learning_rate=learning_rate,
        save_strategy="no",
        disable_tqdm=True,
        **more,
    )
    made = Trainer(run.model, settings, train_dataset=run.dataset, callbacks=[Clock()])
    made.remove_callback(transformers.PrinterCallback)
    made.train()


def loss_only(run):
    """The manual's way to keep `Trainer`'s model from returning logits that nobody reads."""
    model, forward = run.model, run.model.forward

    @wraps(forward)
    def without_logits(*arguments, **keywords):
        outputs = forward(*arguments, **keywords)
        return {"loss": outputs.loss} if model.training and outputs.loss is not None else outputs

    model.forward = without_logits
    trainer(run)


def lora(run):
    import peft

    frozen = run.model.to(torch.bfloat16 if run.device == "cuda" else torch.float32)
    run.model = peft.get_peft_model(frozen, peft.LoraConfig(task_type="CAUSAL_LM", r=16))
    trainer(run, LORA_LEARNING_RATE, gradient_checkpointing=True, gradient_accumulation_steps=ACCUMULATION)
    pairs = torch.stack(run.losses).view(-1, ACCUMULATION)
    run.losses = pairs.sum(-1).tolist()


def lightning(run):
    import lightning
    from lightning.pytorch.plugins.environments import LightningEnvironment

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = run.model

        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), LEARNING_RATE, fused=True)

    class Clock(lightning.Callback):
        def on_train_batch_end(self, _, __, outputs, *___):
            run.losses.append(outputs["loss"])
            run.end_step()

    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    lightning.Trainer(
        devices=1,
        precision="bf16-mixed" if run.device == "cuda" else "32-true",
        max_steps=run.options.steps,
        callbacks=[Clock()],
        plugins=[LightningEnvironment()],  # or it would start MPI, to look for a cluster
        **quiet,
    ).fit(
        torch.compile(Module()), torch.utils.data.DataLoader(run.dataset, run.options.batch, pin_memory=True)
    )


TRAINERS = {train.__name__: train for train in (trainer, loss_only, lightning, lora)}


def train(name, side, options, folder, barrier):
    """In a process of its own."""

    run = None
    try:
        if side == FUSED:
            schedulers.enable()
        run = Run(options, folder, barrier)
        with run.turn, fuser.report() as report:
            TRAINERS[name](run)
            taken = f"{sum(decision.taken for decision in report.decisions)} of {len(report.decisions)}"
            return run.figures() | {"taken": taken}
    finally:
        if not (run and run.is_warm):  # the others wait for it
            with suppress(BrokenBarrierError):
                barrier.wait(LONGEST_COMPILE_SECONDS)


def row(name, stock, fused):

    gaps = [abs(ours - theirs) for ours, theirs in zip(fused["losses"], stock["losses"], strict=True)]
    return [
        name,
        *(figure(side["ms"], ".2f") for side in (stock, fused)),
        figure(ratio(stock["ms"], fused["ms"]), ".3f"),
        *(figure(side["MiB"], ".0f") for side in (stock, fused)),
        *(f"{loss:.4f}" for loss in (stock["losses"][0], stock["losses"][-1], fused["losses"][-1])),
        f"{max(gaps, key=lambda gap: (gap != gap, gap)):.4f}",  # a NaN counts as the widest
        fused["taken"],
    ]


HEADINGS = (
    *("", "stock\nms", "fused\nms", "speed-up", "stock\nMiB", "fused\nMiB"),
    *("first\nloss", "stock's\nlast", "fused's\nlast", "widest\ngap", "taken"),
)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=TRAINERS, default=list(TRAINERS))
    sizes = {"layers": 6, "width": 1024, "vocabulary": 151936, "batch": 4, "tokens": 1024, "steps": 50}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if options.steps < WARM_UP_STEPS + 2:
        parser.error(f"--steps must be at least {WARM_UP_STEPS + 2}")
    runs = [(name, side) for name in dict.fromkeys(options.only) for side in SIDES]
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(max(1, usable_cores() // len(runs)))
    os.environ["OMP_NUM_THREADS"] = "1"
    context, start, rows = multiprocessing.get_context("spawn"), time.monotonic(), []
    with (
        tempfile.TemporaryDirectory() as folder,
        context.Manager() as manager,
        ProcessPoolExecutor(len(runs), context) as pool,
    ):
        barrier = manager.Barrier(len(runs))
        started = {run: pool.submit(train, *run, options, folder, barrier) for run in runs}
        for name in dict.fromkeys(options.only):
            if error := next(filter(None, (started[name, side].exception() for side in SIDES)), None):
                print(f"{name} failed:", error.__cause__ or error, file=sys.stderr, flush=True)
            else:
                stock, fused = (started[name, side].result() for side in SIDES)
                rows.append(row(name, stock, fused))
        if rows:
            print(table_text(rows, HEADINGS))
            print(f"On {stock['card']}, in {time.monotonic() - start:.0f} s", flush=True)
    sys.exit(len(rows) * len(SIDES) < len(runs))


if __name__ == "__main__":
    main()
