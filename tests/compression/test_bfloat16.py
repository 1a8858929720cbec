"""Training in bfloat16 must compute the function that the engines serve."""

import pytest
import torch
from torch.nn import functional

from edge_rec.checkpoint.opening import open_checkpoint
from edge_rec.distill.forward import logits_at
from edge_rec.distill.student import FunctionalModel
from edge_rec.training.pretrained import load_for_tuning, with_lora
from edge_rec.training.recipe import FineTuneRecipe
from tests.support.models import bpe_tokenizer, factor, random_model, save
from tests.support.oracles import TOKENS

INPUTS = torch.tensor([TOKENS]), torch.ones(1, len(TOKENS), dtype=torch.bool)


@pytest.fixture(scope="module")
def qwen2(dataset, tmp_path_factory):
    """As in Qwen2.5, the channels that RoPE turns most slowly have biases in the hundreds."""
    tokenizer = bpe_tokenizer(dataset)
    model = random_model(len(tokenizer) + 1, "qwen2", rope_theta=1e6)
    for block in model.model.layers:
        block.self_attn.q_proj.bias.data[7::8] = 20
        block.self_attn.k_proj.bias.data[7::8] = 400
    return save(model, tokenizer, tmp_path_factory.mktemp("qwen2"))


def divergence_from_float32(checkpoint, logits):
    found, wanted = (x.log_softmax(1) for x in (logits, checkpoint.model()(INPUTS[0]).logits[0]))
    return functional.kl_div(found, wanted, reduction="batchmean", log_target=True).item()


@pytest.mark.parametrize("factored", [False, True])
def test_distillation_does_not_round_large_queries_and_keys(qwen2, dataset, tmp_path, factored):
    options = {"method": "svd", "keep_tables": 0.9, "calibration": 2}
    folder = factor(qwen2, dataset, tmp_path / "c", **options) if factored else qwen2
    checkpoint = open_checkpoint(str(folder))
    rows = torch.arange(checkpoint.config.vocab_size)
    _, logits = FunctionalModel(checkpoint, rows, lambda *_: None, bfloat16=True)(*INPUTS)
    assert 1e-7 < divergence_from_float32(checkpoint, logits.float()) < 2e-3


def test_tuning_does_not_round_large_queries_and_keys(qwen2):
    checkpoint = open_checkpoint(str(qwen2))
    recipe = FineTuneRecipe(lora_rank=4, precision="bfloat16")
    model, _ = load_for_tuning(checkpoint, recipe, [])
    with with_lora(model, recipe):
        logits = logits_at(model, *INPUTS, bfloat16=True)
    assert 1e-7 < divergence_from_float32(checkpoint, logits) < 2e-3
