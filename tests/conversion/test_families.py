"""Each family, through `compress`, `convert` and both engines, against transformers."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from edge_rec.checkpoint.opening import open_checkpoint
from edge_rec.core.errors import UserError
from edge_rec.runtime.files.gguf_file import read_gguf
from tests.support.datasets import tiny_dataset
from tests.support.models import (
    bpe_tokenizer,
    factor,
    random_checkpoint,
    random_model,
    save,
    to_gguf,
    unless_downloadable,
)
from tests.support.oracles import (
    ENGINES,
    TOKENS,
    engine_log_probs,
    load_with_transformers,
    prompter_of,
    torch_log_probs,
)

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
LINEAR = {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}


MULTIPLIERS = {
    "embedding_multiplier": 12,
    "attention_multiplier": 1 / 16,
    "residual_multiplier": 0.26,
    "logits_scaling": 4,
}
ATTENTION_ONLY = {
    "num_local_experts": 0,
    "layer_types": ["attention"] * 2,
    "position_embedding_type": "rope",
    "shared_intermediate_size": 160,
    "mamba_n_heads": 8,
}


def assert_engines_equal_transformers(folder, path, tokens=TOKENS, tolerance=1e-4):
    expected = torch_log_probs(load_with_transformers(folder), tokens)
    for name in ENGINES:
        np.testing.assert_allclose(engine_log_probs(path, name, tokens), expected, atol=tolerance)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"num_key_value_heads": 8}),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope_parameters": LINEAR}),
        ("llama", {"rope_parameters": LLAMA3}),
        ("mistral", {"head_dim": 32, "sliding_window": 4096}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {"head_dim": 32}),
        ("qwen3", {"head_dim": 16, "rope_parameters": LINEAR}),
        ("smollm3", {"num_hidden_layers": 5, "pad_token_id": None, "tie_word_embeddings": True}),
    ],
)
def test_dense_and_factored_logits_equal_transformers(dataset, tmp_path, family, settings):
    folder = random_checkpoint(tmp_path / "dense", dataset, family, **settings)
    path = to_gguf(folder, dataset, tmp_path / "dense.gguf")
    assert_engines_equal_transformers(folder, path)
    tied = settings.get("tie_word_embeddings", False)
    assert ("output.weight" in read_gguf(path).tensors) != tied

    # The factors, multiplied back into transformers' own dense model.
    factored = factor(folder, dataset, tmp_path / "factored")
    model, weights = load_with_transformers(folder), open_checkpoint(str(factored)).weights
    for name, parameter in model.named_parameters():
        if (layer := name.removesuffix("weight")) + "left" in weights.shapes:
            parameter.data = weights[layer + "left"] @ weights[layer + "right"]
    found = engine_log_probs(to_gguf(factored, dataset, tmp_path / "factored.gguf"), "ggml")
    np.testing.assert_allclose(found, torch_log_probs(model, TOKENS), atol=1e-4)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("family", "settings"),
    [("granite", {"attention_bias": True, "mlp_bias": True}), ("granitemoehybrid", ATTENTION_ONLY)],
)
def test_granite_equals_transformers_and_can_be_factored(dataset, tmp_path, family, settings, tied):
    folder = random_checkpoint(
        tmp_path / "c", dataset, family, tie_word_embeddings=tied, **settings | MULTIPLIERS
    )
    assert_engines_equal_transformers(folder, to_gguf(folder, dataset, tmp_path / "m.gguf"))
    factored = factor(folder, dataset, tmp_path / "factored")
    found = engine_log_probs(to_gguf(factored, dataset, tmp_path / "factored.gguf"), "ggml")
    expected = torch_log_probs(open_checkpoint(str(factored)).model(), TOKENS)
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sharded_half_precision_checkpoints(dataset, tmp_path, dtype):
    tokenizer = bpe_tokenizer(dataset)
    model = random_model(len(tokenizer)).to(dtype)
    folder = save(model, tokenizer, tmp_path / "c", max_shard_size="150KB")
    assert len(list(folder.glob("*.safetensors"))) > 3
    assert_engines_equal_transformers(folder, to_gguf(folder, dataset, tmp_path / "m.gguf"))


def test_a_stored_head_wins_over_a_config_that_says_tied(dataset, tmp_path):
    folder = random_checkpoint(tmp_path / "c", dataset, tie_word_embeddings=True)
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].flip(0).clone()
    save_file(tensors, tmp_path / "new", {"format": "pt"})
    (tmp_path / "new").replace(folder / "model.safetensors")
    path = to_gguf(folder, dataset, tmp_path / "m.gguf")
    assert "output.weight" in read_gguf(path).tensors
    assert_engines_equal_transformers(folder, path)


def test_spare_embedding_rows_are_padded_and_missing_ones_refused(dataset, tmp_path):
    folder = random_checkpoint(tmp_path / "more", dataset, vocab_size=448)
    assert_engines_equal_transformers(folder, to_gguf(folder, dataset, tmp_path / "m.gguf"))
    with pytest.raises(UserError, match="only 300 embedding rows"):
        open_checkpoint(str(random_checkpoint(tmp_path / "fewer", dataset, vocab_size=300)))


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("mistral", {"sliding_window": 64}, "sliding window of 64"),
        ("qwen2", {"sliding_window": 64, "use_sliding_window": True}, "sliding window of 64"),
        ("llama", {"rope_parameters": LINEAR | {"rope_type": "yarn"}}, "'yarn'"),
        ("llama", {"hidden_act": "gelu"}, "'gelu'"),
        ("gemma", {}, "architecture 'gemma'"),
        ("smollm3", {"no_rope_layers": [0, 1], "pad_token_id": None}, "blocks without RoPE"),
        ("granitemoehybrid", ATTENTION_ONLY | {"num_local_experts": 2}, "Mamba blocks or experts"),
    ],
)
def test_what_cannot_be_run_exactly_is_refused(
    cli, dataset, data, tmp_path, family, settings, cause
):
    folder = random_checkpoint(tmp_path / "c", dataset, family, **settings)
    flags = ("--data", data, "--item-format", "title", "--out", tmp_path / "m.gguf")
    assert cli("convert", folder, *flags).refused(cause)
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize("name", ["SmolLM2-135M", "SmolLM2-135M-Instruct"])
def test_real_models_equal_transformers(tmp_path, name):
    dataset = tiny_dataset(items=13, users=3)
    with unless_downloadable(name):
        checkpoint = open_checkpoint(f"HuggingFaceTB/{name}")
    path = to_gguf(checkpoint.folder, dataset, tmp_path / "m.gguf")
    prompter = prompter_of(path)
    tokens = prompter.prompt([0, 1, 12]).tokens
    text = prompter.spec.render([dataset.titles[item] for item in ("0", "1", "12")])
    assert tokens == checkpoint.tokenizer.inner(text).input_ids
    assert text.endswith("<|im_start|>assistant\n") == name.endswith("Instruct")
    assert_engines_equal_transformers(checkpoint.folder, path, tokens, tolerance=2e-3)
    path.unlink()
