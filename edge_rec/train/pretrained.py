"""A pretrained model, made ready for fine-tuning."""

from collections.abc import Callable

import torch
from transformers import PreTrainedModel

from edge_rec.checkpoint.checkpoint import Checkpoint
from edge_rec.core.errors import UserError
from edge_rec.core.families import LINEARS
from edge_rec.train.recipe import FineTuneRecipe


def load_for_tuning(base: Checkpoint, tuning: FineTuneRecipe, codes: list[str]) -> PreTrainedModel:
    """The base model, with any `codes` that it lacks added to it and to its tokenizer."""
    if base.metadata.ranks:
        raise UserError(f"{base.name} is factored. Fine-tune the dense model, then compress it.")
    if tuning.precision != "float32" and not tuning.lora_rank:
        raise UserError("Only LoRA can keep its frozen weights at bfloat16. Set lora_rank too.")
    model = base.model(getattr(torch, tuning.precision))
    tokens = base.tokenizer.add_tokens(codes)
    if tokens > model.config.vocab_size:
        model.resize_token_embeddings(tokens)
    return model


def add_lora(model: PreTrainedModel, rank: int, *, learn_tables: bool) -> Callable[[], object]:
    """Freeze the model but for adapters on its layers. Returns what folds them back into it."""
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=list(LINEARS))
    wrapped = get_peft_model(model, config)
    if learn_tables:  # A new token means nothing until its rows are trained.
        model.get_input_embeddings().float().requires_grad_()
        model.get_output_embeddings().float().requires_grad_()
    return wrapped.merge_and_unload
