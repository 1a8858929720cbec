"""--rounding learned."""

import numpy as np
import pytest
import torch

from edge_rec.checkpoint.weights import EMBEDDING, HEAD
from edge_rec.compression.calibration import calibration_samples
from edge_rec.conversion.options import ConvertOptions
from edge_rec.conversion.quantize import learned
from edge_rec.conversion.write.architecture import gguf_name
from edge_rec.core.families import FAMILIES
from edge_rec.data.split import held_out
from edge_rec.distill import compressed as distill
from edge_rec.distill import student
from edge_rec.runtime.files.gguf_file import read_gguf
from tests.support.models import CODES, factor, random_checkpoint, to_gguf
from tests.support.oracles import engine_log_probs, prompter_of, read_by_ggml


@pytest.fixture(autouse=True)
def few_epochs(monkeypatch):
    monkeypatch.setattr(distill, "_MOST_EPOCHS", 6)


@pytest.mark.parametrize("kind", ["tied", "factored"])
def test_the_file_holds_exactly_what_was_trained(dataset, tmp_path, monkeypatch, kind):
    """Qwen2's rows keep their order in the file. A width of 96 pads the table."""
    folder = random_checkpoint(
        tmp_path / "c", dataset, "qwen2", hidden_size=96, tie_word_embeddings=kind == "tied"
    )
    if kind == "factored":
        folder = factor(
            folder, dataset, tmp_path / "f", CODES, keep=0.9, rank_multiple=16, keep_tables=0.5
        )
    students = []
    monkeypatch.setattr(student, "_UNUSED_ROWS", 20)
    monkeypatch.setattr(
        learned,
        "train_student",
        lambda *a: students.append(distill.train_student(*a)) or students[0],
    )
    options = ConvertOptions(quant="q4_0", table_quant="q2_0", rounding="learned")
    file = read_gguf(to_gguf(folder, dataset, tmp_path / "m.gguf", prompt=CODES, options=options))
    trained, record = students[0]
    assert record["epochs"] > 0
    for name, weight in trained.learning.items():
        tensor = file.tensors[gguf_name(name, FAMILIES["llama"])]
        raw, plain = file.read(tensor), {0: np.float32, 1: np.float16}.get(tensor.type)
        stored = (raw.view(plain) if plain else read_by_ggml(raw, tensor.type)).reshape(
            tensor.shape
        )
        stored = stored[trained.rows] if name in (EMBEDDING, HEAD) else stored
        values = torch.atleast_2d(weight().detach()).numpy()
        assert np.array_equal(stored[: len(values), : values.shape[1]], values), name


def test_it_comes_nearer_to_the_model_than_the_nearest_rounding(
    trained_on_codes, dataset, tmp_path
):
    def log_probs(**options):
        path = to_gguf(
            trained_on_codes,
            dataset,
            tmp_path / "m.gguf",
            prompt=CODES,
            options=ConvertOptions(**options),
        )
        prompter = prompter_of(path)
        histories = (prompter.catalog.numbers(c.history) for c in held_out(dataset, "test", 8))
        return np.concatenate(
            [engine_log_probs(path, "llama", prompter.prompt(h).tokens) for h in histories]
        )

    exact = log_probs(quant="f32")
    nearest, trained = (
        (
            np.exp(exact) * (exact - log_probs(quant="q2_0", table_quant="q2_0", rounding=rounding))
        ).sum()
        for rounding in ("nearest", "learned")
    )
    assert trained < 0.8 * nearest


def test_an_llm_that_starts_near_its_teacher_learns_at_a_lower_rate(
    trained_on_codes, dataset, tmp_path, monkeypatch
):
    monkeypatch.setattr("edge_rec.checkpoint.checkpoint._LARGE", 0)
    monkeypatch.setattr(distill, "_MOST_EPOCHS", 1)
    rates, schedule = [], distill.Schedule
    monkeypatch.setattr(
        distill,
        "Schedule",
        lambda **given: rates.append(given["learning_rate"]) or schedule(**given),
    )
    for quant in ("q8_0", "q2_0"):
        options = ConvertOptions(quant=quant, table_quant=quant, rounding="learned")
        to_gguf(trained_on_codes, dataset, tmp_path / "m.gguf", prompt=CODES, options=options)
    assert 0 < 5 * rates[0] < rates[1]


def test_plain_scoring_preserves_the_forced_tokens_too(trained_on_titles, dataset, tmp_path):
    def log_probs(**options):
        path = to_gguf(
            trained_on_titles, dataset, tmp_path / "m.gguf", options=ConvertOptions(**options)
        )
        samples = calibration_samples(prompter_of(path), dataset, 8, 1)
        return np.concatenate([engine_log_probs(path, "llama", s.tokens) for s in samples])

    exact = log_probs(quant="f32")
    plain, catalogue = (
        (np.exp(exact) * (exact - log_probs(quant="q2_0", rounding="learned", scoring=name))).sum()
        for name in ("plain", "catalogue")
    )
    assert plain < catalogue


def test_what_it_cannot_do_is_refused(cli, dense, trained_on_codes, titles_gguf, data, tmp_path):
    def convert(source, *flags):
        return cli("convert", source, "--data", data, "--out", tmp_path / "m.gguf", *flags)

    learning = ("--quant", "q4_0", "--rounding", "learned")
    assert convert(dense, "--rounding", "learned").refused("q8_0, q4_0 or q2_0")
    assert convert(dense, "--minutes", 1).refused("--rounding learned")
    assert convert(titles_gguf, *learning).refused("needs the checkpoint")
    assert convert(dense, *learning, "--teacher", trained_on_codes).refused("other tokens")
