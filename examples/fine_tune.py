"""Fine-tune a language model with Hugging Face's Trainer. It needs transformers and accelerate.

python examples/fine_tune.py                                          # a tiny model learns this file
python examples/fine_tune.py --model Qwen/Qwen3-0.6B --text book.txt --tokens 1024 --steps 500
"""

import argparse
from pathlib import Path

import torch
import transformers

import schedulers

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--model", help="a name on the Hugging Face Hub, or a folder")
parser.add_argument("--text", type=Path, default=Path(__file__), help="a file in UTF-8")
parser.add_argument("--tokens", type=int, default=32, help="in a sequence")
parser.add_argument("--batch", type=int, default=4)
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--output", default="fine-tuned", help="the folder for the result")
arguments = parser.parse_args()

schedulers.enable()  # the one line

transformers.set_seed(0)
text = arguments.text.read_text("utf-8-sig")
if arguments.model:
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    tokens, learning_rate = transformers.AutoTokenizer.from_pretrained(arguments.model).encode(text), 2e-5
else:  # its tokens are bytes
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes))
    tokens, learning_rate = list(text.encode()), 1e-2

if len(tokens) < arguments.batch * arguments.tokens:
    parser.error(f"{arguments.text} has {len(tokens)} tokens, which is less than one batch")
sequences = torch.tensor(tokens).unfold(0, arguments.tokens, arguments.tokens)

settings = transformers.TrainingArguments(
    arguments.output,
    torch_compile=True,
    bf16=torch.cuda.is_available(),
    per_device_train_batch_size=arguments.batch,
    dataloader_drop_last=True,  # a smaller last batch would compile again
    max_steps=arguments.steps,
    learning_rate=learning_rate,
    logging_steps=10,
    save_strategy="no",
)
dataset = [{"input_ids": sequence, "labels": sequence} for sequence in sequences]
trainer = transformers.Trainer(model, settings, train_dataset=dataset)
trainer.train()
trainer.save_model()
