"""Dropping blocks, and methods one after another."""

import numpy as np
import pytest
import torch

from edge_rec.checkpoint.opening import open_checkpoint
from edge_rec.distill.objectives.divergence import KlDivergence
from tests.support.models import bpe_tokenizer, factor, random_model, save, to_gguf
from tests.support.oracles import TOKENS, engine_log_probs, load_with_transformers, torch_log_probs


@torch.no_grad()
def with_idle_blocks(folder, dataset, idle, family="llama", **settings):
    tokenizer = bpe_tokenizer(dataset)
    model = random_model(len(tokenizer), family, num_hidden_layers=6, pad_token_id=None, **settings)
    for index in idle:
        model.model.layers[index].self_attn.o_proj.weight.mul_(1e-4)
        model.model.layers[index].mlp.down_proj.weight.mul_(1e-4)
    return save(model, tokenizer, folder)


@pytest.mark.parametrize("tied", [False, True])
def test_the_blocks_without_effect_go_and_stock_llama_cpp_runs_the_rest(dataset, tmp_path, tied):
    whole = with_idle_blocks(tmp_path / "whole", dataset, [0, 2, 3, 5], tie_word_embeddings=tied)
    out = factor(whole, dataset, tmp_path / "out", method="shallow", keep=0.34)
    record = open_checkpoint(str(out)).provenance["compression"]
    assert (record["blocks"], record["kept"]) == ([1, 4], 1 / 3)
    expected = torch_log_probs(load_with_transformers(whole), TOKENS)
    np.testing.assert_allclose(
        torch_log_probs(load_with_transformers(out), TOKENS), expected, atol=0.02
    )
    served = engine_log_probs(to_gguf(out, dataset, tmp_path / "m.gguf"), "llama")
    np.testing.assert_allclose(served, expected, atol=0.02)


def test_a_block_keeps_its_rope_or_its_lack_of_one(dataset, tmp_path):
    whole = with_idle_blocks(tmp_path / "whole", dataset, [0, 1, 2, 4], "smollm3")
    out = factor(whole, dataset, tmp_path / "out", method="shallow", keep=0.34)
    assert 3 not in open_checkpoint(str(out)).provenance["compression"]["blocks"]


def test_methods_follow_each_other_until_there_are_factors(cli, dense, data, tmp_path):
    def compress(source, method):
        flags = ("--data", data, "--calibration", 16, "--rank-multiple", 4, "--json")
        return cli("compress", source, "--method", method, "--out", tmp_path / method, *flags)

    compress(dense, "shallow")
    compress(tmp_path / "shallow", "narrow")
    last = compress(tmp_path / "narrow", "od-llm").json
    assert 0.11 < last["kept"] <= 0.125 and last["first"]["first"]["method"] == "shallow"
    assert compress(tmp_path / "od-llm", "whiten").refused("already compressed into factors")
    assert compress(tmp_path / "narrow", "narrow").refused("would be lost")
    flags = ("--data", data, "--out", tmp_path / "none")
    assert cli("compress", dense, "--method", "shallow", "--keep", 0.4, *flags).refused("2 blocks")


def test_the_divergence_and_its_gradient_are_torchs_own():
    logits, taught = torch.randn(2, 70, 2000, generator=torch.Generator().manual_seed(0))
    logits.requires_grad_()
    wanted = torch.nn.functional.kl_div(logits.log_softmax(1), taught.softmax(1), reduction="sum")
    found = KlDivergence.apply(logits, taught.softmax(1))
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(3 * x, logits) for x in (found, wanted)))
