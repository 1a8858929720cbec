"""The optimisation loop: a fixed number of epochs, shortened to fit a deadline."""

import math
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import LlamaForCausalLM

from edge_rec.core import progress
from edge_rec.core.errors import UserError
from edge_rec.train.examples import IGNORED, Example, as_tensors, batches
from edge_rec.train.recipe import Recipe

_WARM_UP = 0.03
_CLOCK_GRACE = 0.1


@dataclass(frozen=True)
class Outcome:
    epochs: float
    """How many were run."""
    chosen_epoch: float
    validation_loss: float
    """Minus the mean log-probability of the validation targets, at the chosen epoch."""


def _loss(model: LlamaForCausalLM, batch: list[Example], reduction: str) -> Tensor:
    # Attention is causal and the padding is on the right, so no attention mask is needed.
    tokens, labels = as_tensors(batch)
    counted = labels != IGNORED
    hidden = model.model(tokens, use_cache=False).last_hidden_state[counted]
    return functional.cross_entropy(model.lm_head(hidden), labels[counted], reduction=reduction)


@torch.no_grad()
def _validation_loss(model: LlamaForCausalLM, validation: list[list[Example]]) -> float:
    model.eval()
    total = sum(_loss(model, batch, "sum").item() for batch in validation)
    model.train()
    return total / sum(map(len, validation))


@contextmanager
def _dropout(model: LlamaForCausalLM, rate: float, seed: int) -> Iterator[None]:
    """Dropout on all that enters the residual stream, by hooks: the model stays a plain Llama."""
    rng = np.random.default_rng(seed)

    def drop(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        if not module.training:
            return output
        # numpy draws several times faster than torch does on a CPU.
        kept = torch.from_numpy(rng.random(output.shape, dtype=np.float32) >= rate)
        return output * (kept / (1 - rate))

    ends = ("embed_tokens", "o_proj", "down_proj") if rate else ()
    writers = [module for name, module in model.named_modules() if name.endswith(ends)]
    hooks = [module.register_forward_hook(drop) for module in writers]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


def _optimizer(model: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1]},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(
        groups, betas=(0.9, 0.98), weight_decay=recipe.weight_decay, fused=True
    )


def _rate(done: float) -> float:
    """The share of the peak learning rate: a short warm-up, then a cosine to zero."""
    return min(1.0, (done + 1e-3) / _WARM_UP) * (1 + math.cos(math.pi * done)) / 2


def fit(
    model: LlamaForCausalLM,
    epoch_examples: Callable[[random.Random], list[Example]],
    validation: list[Example],
    recipe: Recipe,
    deadline: float,
    seed: int,
) -> Outcome:
    """Train until the epochs end or `time.monotonic()` nears `deadline`; keep the best epoch.

    The schedule follows the clock once the epochs fall behind it, so a run that is short of
    time still ends at a low learning rate. One that is not gives the same weights every time.
    """
    rng = random.Random(seed)
    checks = batches(validation, recipe.batch_tokens, rng)
    optimizer = _optimizer(model, recipe)

    before = time.monotonic()
    _validation_loss(model, checks[:3])
    start = time.monotonic()
    reserve = 1.5 * (start - before) * len(checks) / len(checks[:3])
    allowed = max(deadline - start - reserve, 1e-9)

    best, weights, done, epochs = Outcome(0, 0, math.inf), {}, 0.0, 0.0
    with _dropout(model, recipe.dropout, seed), progress.task("Training", 100, "%") as update:
        while done < 1:
            steps = batches(epoch_examples(rng), recipe.batch_tokens, rng)
            finished = round(epochs)
            for number, batch in enumerate(steps, 1):
                for group in optimizer.param_groups:
                    group["lr"] = recipe.learning_rate * _rate(done)
                loss = _loss(model, batch, "mean")
                loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
                epochs = finished + number / len(steps)
                clock = (time.monotonic() - start) / allowed
                done = max(epochs / recipe.epochs, (clock - _CLOCK_GRACE) / (1 - _CLOCK_GRACE))
                note = f", validation {best.validation_loss:.3f}" if weights else ""
                update(100 * min(done, 1), f"epoch {epochs:.1f}, loss {loss.item():.2f}{note}")
                if done >= 1:
                    break
            measured = _validation_loss(model, checks)
            if measured < best.validation_loss:
                best = Outcome(epochs, epochs, measured)
                weights = {name: value.clone() for name, value in model.state_dict().items()}
            if time.monotonic() - start >= allowed:
                break
    if not weights:
        raise UserError("Training diverged: the loss is not finite. Lower the learning_rate.")
    model.load_state_dict(weights)
    return Outcome(round(epochs, 2), round(best.chosen_epoch, 2), best.validation_loss)
