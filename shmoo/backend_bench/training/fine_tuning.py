"""Language models with their real vocabularies, as trainers run them: the step returns only the loss."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shmoo.backend_bench.regions.language.losses import log_probs
from shmoo.backend_bench.training.recipe import CAUSAL_TOKENS, LAYERS, Recipe
from shmoo.backend_bench.training.trainable import Trainable, library

QWEN_VOCABULARY, GEMMA_VOCABULARY = 151936, 256000
LEARNING_RATE = 1e-4
# DPO's loss adds up a whole answer's log-probabilities, so it moves much faster.
DPO_LEARNING_RATE, DPO_BETA = 2e-6, 0.1


def _built(name: str, recipe: Recipe, **sizes: Any) -> Any:
    transformers = library("transformers")
    shared = {"num_hidden_layers": LAYERS, "use_cache": False, "tie_word_embeddings": True}
    config = getattr(transformers, f"{name}Config")(**shared, **sizes)
    with torch.device(recipe.device):  # a CPU would take many seconds to draw the weights
        return getattr(transformers, f"{name}ForCausalLM")(config)


def _qwen3(name: str, recipe: Recipe, **sizes: Any) -> Any:
    """Qwen3-0.6B's widths."""
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
    widths = {"vocab_size": QWEN_VOCABULARY, "hidden_size": 1024, "intermediate_size": 3072}
    return _built(name, recipe, **heads, **widths, **sizes)


def _tokens(model: Any, recipe: Recipe, sequences: int) -> Tensor:
    return torch.randint(model.config.vocab_size, (sequences, recipe.tokens or CAUSAL_TOKENS))


def _supervised(model: Any, recipe: Recipe) -> Trainable:
    def loss(tokens: Tensor) -> Any:
        return model(input_ids=tokens, labels=tokens).loss

    def data() -> list[Tensor]:
        return [_tokens(model, recipe, recipe.batch)]

    return Trainable(model, data, learning_rate=LEARNING_RATE, loss=loss, clips=True)


def qwen3(recipe: Recipe) -> Trainable:
    return _supervised(_qwen3("Qwen3", recipe), recipe)


def gemma2(recipe: Recipe) -> Trainable:
    """Gemma 2 2B at half its width. Its attention has no cap, which torch's attention cannot apply."""
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "attn_logit_softcapping": None}
    widths = {"vocab_size": GEMMA_VOCABULARY, "hidden_size": 1152, "intermediate_size": 4608}
    return _supervised(_built("Gemma2", recipe, final_logit_softcapping=30.0, **heads, **widths), recipe)


def qwen3_moe(recipe: Recipe) -> Trainable:
    """Qwen3-30B-A3B at half its width, with half its experts."""
    experts = {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 384}
    model = _qwen3("Qwen3Moe", recipe, norm_topk_prob=True, experts_implementation="grouped_mm", **experts)
    return _supervised(model, recipe)._replace(narrow=[layer.mlp.experts for layer in model.model.layers])


def dpo(recipe: Recipe) -> Trainable:
    """Direct preference optimization of `qwen3` against a frozen copy. Chosen answers precede rejected."""
    policy = _qwen3("Qwen3", recipe)
    frozen = deepcopy(policy).requires_grad_(False)

    def loss(tokens: Tensor, is_answer: Tensor) -> Tensor:
        with torch.no_grad():
            before = log_probs(frozen(input_ids=tokens).logits, tokens, is_answer)
        chosen, rejected = (log_probs(policy(input_ids=tokens).logits, tokens, is_answer) - before).chunk(2)
        return -F.logsigmoid(DPO_BETA * (chosen - rejected)).mean()

    def data() -> list[Tensor]:
        tokens = _tokens(policy, recipe, 2 * recipe.batch)
        length = tokens.shape[1]
        prompt = length // 4
        tokens[recipe.batch :, :prompt] = tokens[: recipe.batch, :prompt]
        return [tokens, (torch.arange(length) >= prompt).repeat(len(tokens), 1)]

    both = nn.ModuleList([policy, frozen])
    return Trainable(both, data, learning_rate=DPO_LEARNING_RATE, loss=loss, clips=True, narrow=[frozen])
