"""Gemma 3 against transformers, with a window of 6 tokens, which every prompt here outruns."""

import numpy as np
import pytest
import torch

from edge_rec.checkpoint.opening import open_checkpoint
from edge_rec.compression.calibration import Activations
from edge_rec.conversion.read_back.checkpoint import read_back
from edge_rec.core.errors import UserError
from edge_rec.distill.examples import Example
from tests.support.models import CODES, factor, random_checkpoint, to_gguf
from tests.support.oracles import (
    ENGINES,
    TOKENS,
    assert_is_top_of,
    brute_force_by_forks,
    engine_log_probs,
    load_with_transformers,
    prompter_of,
    serve,
    torch_log_probs,
)

GEMMA = {
    "hidden_size": 64,
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "num_attention_heads": 4,
    "num_hidden_layers": 3,
    "sliding_window": 6,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
    },
    "pad_token_id": None,
}
TOLERANCE = 5e-3
"""ggml reads GELU from a table of f16 values, on both engines."""


@pytest.fixture(scope="module")
def gemma(dataset, shared):
    return random_checkpoint(shared / "gemma", dataset, "gemma3_text", **GEMMA)


@pytest.fixture(scope="module")
def gemma_gguf(gemma, dataset, shared):
    return to_gguf(gemma, dataset, shared / "gemma.gguf", history=2)


@pytest.mark.parametrize("engine", ENGINES)
def test_logits_equal_transformers(gemma, gemma_gguf, engine):
    expected = torch_log_probs(load_with_transformers(gemma), TOKENS)
    np.testing.assert_allclose(engine_log_probs(gemma_gguf, engine), expected, atol=TOLERANCE)


def test_catalogue_scoring_and_its_fit_see_the_window(gemma, gemma_gguf):
    model, history = load_with_transformers(gemma), ("12", "13")
    expected = brute_force_by_forks(model, prompter_of(gemma_gguf), history)
    for engine, batch in (("llama", 1), ("ggml", 1), ("ggml", 2)):
        with serve(gemma_gguf, engine, scoring="catalogue", batch=batch) as searcher:
            assert_is_top_of(searcher.rank(history).items, expected, 10, TOLERANCE)


@torch.no_grad()
def test_calibration_passes_through_the_blocks_as_the_whole_model_does(gemma):
    checkpoint = open_checkpoint(str(gemma))
    stream = Activations([Example(TOKENS, TOKENS)], checkpoint)
    for index in range(3):
        stream.advance(checkpoint.block(index))
    expected = load_with_transformers(gemma).model(torch.tensor([TOKENS])).last_hidden_state
    np.testing.assert_allclose(checkpoint.final_norm()(stream.hidden[0]), expected[0], atol=1e-4)


def test_factored_layers_and_tables_equal_their_products_in_transformers(gemma, dataset, tmp_path):
    out = factor(gemma, dataset, tmp_path / "c", CODES, method="od-llm", keep_tables=0.5)
    model, weights = load_with_transformers(gemma), open_checkpoint(str(out)).weights
    for name, parameter in model.named_parameters():
        if (layer := name.removesuffix("weight")) + "right" in weights.shapes:
            parameter.data = weights[layer + "left"] @ weights[layer + "right"]
    rows = weights["model.embed_tokens.weight"]
    model.model.embed_tokens.weight.data = rows @ weights["model.embed_tokens.left"].T
    model.lm_head.weight = torch.nn.Parameter(rows @ weights["lm_head.right"])
    expected = torch_log_probs(model, TOKENS)
    found = engine_log_probs(to_gguf(out, dataset, tmp_path / "m.gguf", prompt=CODES), "ggml")
    np.testing.assert_allclose(found, expected, atol=TOLERANCE)
    trained = torch_log_probs(open_checkpoint(str(out)).model(), TOKENS)
    np.testing.assert_allclose(trained, expected, atol=1e-4)


@pytest.mark.parametrize("method", ["shallow", "narrow"])
def test_smaller_dense_models_run_on_stock_llama_cpp(gemma, dataset, tmp_path, method):
    out = factor(gemma, dataset, tmp_path / "c", CODES, method=method, keep=0.7)
    expected = torch_log_probs(model := load_with_transformers(out), TOKENS)
    found = engine_log_probs(to_gguf(out, dataset, tmp_path / "m.gguf", prompt=CODES), "llama")
    np.testing.assert_allclose(found, expected, atol=TOLERANCE)
    blocks = open_checkpoint(str(out)).provenance["compression"].get("blocks") or range(3)
    assert model.config.layer_types == [GEMMA["layer_types"][block] for block in blocks]


def test_a_gguf_file_reads_back_as_its_checkpoint(gemma, gemma_gguf, dataset, tmp_path):
    read_back(gemma_gguf, dataset, CODES.replace(item_format=None), tmp_path / "back")
    found, expected = (
        torch_log_probs(load_with_transformers(folder), TOKENS)
        for folder in (tmp_path / "back", gemma)
    )
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("odd", [{"query_pre_attn_scalar": 16}, {"final_logit_softcapping": 30.0}])
def test_what_llama_cpp_would_run_otherwise_is_refused(dataset, tmp_path, odd):
    folder = random_checkpoint(tmp_path / "c", dataset, "gemma3_text", **GEMMA | odd)
    with pytest.raises(UserError, match="cannot run exactly"):
        to_gguf(folder, dataset, tmp_path / "m.gguf")
