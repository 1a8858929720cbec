"""Files with llama.cpp's own names for Granite and for some pre-tokenizers can be compressed."""

import numpy as np
import pytest
from gguf import GGUFReader, GGUFWriter

from edge_rec.checkpoint.opening import open_checkpoint
from edge_rec.conversion.read_back.checkpoint import read_back
from edge_rec.conversion.read_back.tokenizer import read_tokenizer
from edge_rec.runtime.files.gguf_file import read_gguf
from edge_rec.runtime.files.tokenizer import FileTokenizer
from tests.conversion.test_foreign_gguf import rewritten
from tests.support.models import CODES, factor, finish, to_gguf
from tests.support.oracles import engine_log_probs

SCALES = {
    "embedding_scale": 12,
    "attention.scale": 1 / 16,
    "residual_scale": 0.26,
    "logit_scale": 4,
}


def test_a_granite_file_reads_back_as_the_model_that_llama_cpp_runs(codes_gguf, dataset, tmp_path):
    source = GGUFReader(rewritten(codes_gguf, tmp_path / "plain.gguf", "granite"))
    writer = GGUFWriter(path := tmp_path / "granite.gguf", "granite")
    for key, field in source.fields.items():
        if key.startswith(("granite.", "tokenizer.")):
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in SCALES.items():
        writer.add_float32(f"granite.{key}", value)
    for tensor in source.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    finish(writer)

    read_back(path, dataset, CODES, tmp_path / "back")
    ours = to_gguf(tmp_path / "back", dataset, tmp_path / "ours.gguf", prompt=CODES)
    expected = engine_log_probs(path, "llama")
    assert np.abs(expected - engine_log_probs(codes_gguf, "llama")).max() > 1
    np.testing.assert_allclose(engine_log_probs(ours, "ggml"), expected, atol=1e-4)
    factored = factor(tmp_path / "back", dataset, tmp_path / "factored", CODES, method="svd")
    assert open_checkpoint(str(factored)).metadata.ranks


@pytest.mark.parametrize("pre", ["smaug-bpe", "deepseek-r1-qwen", "refact"])
def test_a_pre_tokenizer_cuts_as_in_llama_cpp(codes_gguf, dataset, tmp_path, pre):
    file = read_gguf(rewritten(codes_gguf, tmp_path / "m.gguf", change={"tokenizer.ggml.pre": pre}))
    texts = [*dataset.titles.values(), "Lamp 1219 and 27\n\n Rug  14's", dataset.descriptions["12"]]
    with FileTokenizer(file) as stock:
        expected = stock.encode(texts, control=True)
    assert read_tokenizer(file)(texts, add_special_tokens=False).input_ids == expected
