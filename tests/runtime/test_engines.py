import ctypes
import random
from contextlib import closing
from importlib import metadata

import numpy as np
import pytest
from gguf import GGUFReader, GGUFWriter, quants

from edge_rec.checkpoint.opening import open_checkpoint
from edge_rec.core.errors import UserError
from edge_rec.runtime.bindings.ggml import DECLARATIONS, declarations
from edge_rec.runtime.bindings.llama import llama
from edge_rec.runtime.engines import open_engine
from edge_rec.runtime.engines.base import BATCH, START, Capacity
from edge_rec.runtime.files.gguf_file import read_gguf
from edge_rec.runtime.options import ServingOptions
from tests.support.models import finish, to_gguf
from tests.support.oracles import (
    ENGINES,
    TOKENS,
    all_log_probs,
    engine_log_probs,
    load_with_transformers,
    torch_log_probs,
)


@pytest.mark.parametrize("name", ENGINES)
def test_a_tree_that_grows_and_is_pruned_at_random_equals_transformers(dense, titles_gguf, name):
    model, rng = load_with_transformers(dense), random.Random(0)
    with closing(
        open_engine(read_gguf(titles_gguf), Capacity(96, 12), ServingOptions(engine=name))
    ) as engine:
        sequences = {START: []}
        for _ in range(25):
            tokens, parents = [rng.randrange(300) for _ in range(6)], []
            for node, token in enumerate(tokens, engine.next_node):
                parents.append(rng.choice(list(sequences)))  # Often a token of this very batch.
                sequences[node] = [*sequences[parents[-1]], token]
            found = all_log_probs(engine, tokens, model.config.vocab_size, parents)
            added = range(engine.next_node - 6, engine.next_node)
            expected = [torch_log_probs(model, sequences[node])[-1] for node in added]
            np.testing.assert_allclose(found, expected, atol=1e-4)
            kept = rng.sample([node for node in sequences if node != START], 3)
            engine.keep(kept)
            sequences = {node: sequences[node] for node in kept}


@pytest.mark.parametrize("name", ENGINES)
def test_a_prompt_longer_than_a_batch_equals_transformers(dense, titles_gguf, name):
    tokens = (TOKENS * 60)[: 2 * BATCH + 9]
    expected = torch_log_probs(load_with_transformers(dense), tokens)[-1]
    with closing(
        open_engine(read_gguf(titles_gguf), Capacity(len(tokens), 1), ServingOptions(engine=name))
    ) as engine:
        found = engine.follow(tokens, START, np.arange(len(expected)))
    np.testing.assert_allclose(found, expected, atol=5e-4)


@pytest.mark.parametrize(("quant", "loss"), [("f16", 0.005), ("q8_0", 0.04), ("q4_0", 0.4)])
def test_rounded_files_stay_near_transformers_and_the_engines_agree(
    dense, dataset, tmp_path, quant, loss
):
    path = to_gguf(dense, dataset, tmp_path / "m.gguf", quant)
    stock, ours = (engine_log_probs(path, name) for name in ENGINES)
    expected = torch_log_probs(load_with_transformers(dense), TOKENS)
    assert 0 < np.abs(stock - expected).mean() < loss
    assert np.abs(ours - stock).mean() < loss / 4


def test_factors_equal_the_factored_torch_model(factored, factored_gguf):
    expected = torch_log_probs(open_checkpoint(str(factored)).model(), TOKENS)
    np.testing.assert_allclose(engine_log_probs(factored_gguf, "ggml"), expected, atol=1e-4)


def as_zeros_and_adapter(path, folder):
    """A factored file as stock llama.cpp can run it: zero layers, and the factors as LoRA."""
    source = GGUFReader(path)
    base, adapter = GGUFWriter(folder / "base", "llama"), GGUFWriter(folder / "adapter", "llama")
    for key, field in source.fields.items():
        if key.startswith(("llama.", "tokenizer.")):
            base.add_key_value(key, field.contents(), *field.types)
    adapter.add_type("adapter")
    adapter.add_string("adapter.type", "lora")
    adapter.add_float32("adapter.lora.alpha", 0)  # Zero means that the product is not scaled.
    tensors = {tensor.name: tensor for tensor in source.tensors}
    for name, tensor in tensors.items():
        layer, _, part = name.rpartition(".")
        if part in ("left", "right"):
            lora_name = f"{layer}.weight.lora_{'b' if part == 'left' else 'a'}"
            adapter.add_tensor(lora_name, tensor.data, raw_dtype=tensor.tensor_type)
        else:
            base.add_tensor(name, tensor.data, raw_dtype=tensor.tensor_type)
        if part == "left":
            zeros = np.zeros((tensor.shape[1], tensors[f"{layer}.right"].shape[0]), np.float32)
            kind = tensor.tensor_type
            base.add_tensor(f"{layer}.weight", quants.quantize(zeros, kind), raw_dtype=kind)
    finish(base)
    finish(adapter)
    return folder / "base", folder / "adapter"


@pytest.mark.parametrize(
    ("quant", "tolerance"), [("f32", 1e-5), ("f16", 2e-3), ("q8_0", 0.02), ("q4_0", 0.03)]
)
def test_factors_equal_stock_llama_cpp_with_a_lora_adapter(
    factored, dataset, tmp_path, quant, tolerance
):
    path = to_gguf(factored, dataset, tmp_path / "m.gguf", quant)
    ours, lib = engine_log_probs(path, "ggml"), llama()
    base, adapter = as_zeros_and_adapter(path, tmp_path)
    with closing(
        open_engine(read_gguf(base), Capacity(64, 1), ServingOptions(engine="llama"))
    ) as stock:
        without = all_log_probs(stock, TOKENS, ours.shape[1])
        stock.rewind(0)
        loaded = lib.llama_adapter_lora_init(stock.model, bytes(adapter))
        adapters, scales = (lib.llama_adapter_lora_p_ctypes * 1)(loaded), (ctypes.c_float * 1)(1)
        assert lib.llama_set_adapters_lora(stock.context, adapters, 1, scales) == 0
        expected = all_log_probs(stock, TOKENS, ours.shape[1])
    assert np.abs(ours - expected).mean() < tolerance
    assert np.abs(ours - without).mean() > 0.5


def test_four_bit_factors_use_the_repacked_kernels(factored, dataset, tmp_path):
    features = llama().llama_print_system_info().decode()
    if "REPACK = 1" not in features or not ("AVX2 = 1" in features or "DOTPROD = 1" in features):
        pytest.skip("this CPU or this build of ggml has no repacked kernels")
    file = read_gguf(to_gguf(factored, dataset, tmp_path / "m.gguf", "q4_0"))
    factors = {name for name in file.tensors if name.endswith((".left", ".right"))}
    with closing(open_engine(file, Capacity(8, 1))) as engine:
        assert len(factors) == 28
        stacked = engine.weights.stacked
        assert len(stacked) == 10
        assert {stacked.get(name, [name])[0] for name in factors} <= set(engine.weights.repacked)


def test_the_llama_engine_refuses_factors(factored_gguf):
    with pytest.raises(UserError, match="--engine ggml"):
        open_engine(read_gguf(factored_gguf), Capacity(8, 1), ServingOptions(engine="llama"))


@pytest.mark.parametrize("name", ENGINES)
def test_two_threads_give_the_scores_of_transformers(dense, titles_gguf, name):
    expected = torch_log_probs(load_with_transformers(dense), TOKENS)
    serving = ServingOptions(engine=name, threads=2)
    with closing(open_engine(read_gguf(titles_gguf), Capacity(len(TOKENS), 1), serving)) as engine:
        np.testing.assert_allclose(
            all_log_probs(engine, TOKENS, expected.shape[1]), expected, atol=1e-4
        )


@pytest.mark.parametrize("header", [DECLARATIONS, DECLARATIONS.with_name("llama_api.h")])
def test_the_bound_functions_are_declared_as_in_their_headers(header):
    headers = [
        f
        for f in metadata.files("llama-cpp-python")
        if f.match("include/*.h") and "cpp" not in f.name
    ]
    theirs = declarations("\n".join(file.read_text() for file in headers))
    ours = declarations(header.read_text())
    assert len(ours) == header.read_text().count(";")
    assert ours == {name: theirs[name] for name in ours}
    assert theirs["ggml_row_size"] == ["size_t", "enum ggml_type", "int64_t"]
