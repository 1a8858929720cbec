"""anchored, distill, narrow and the factored tables."""

from dataclasses import replace
from itertools import combinations, product

import numpy as np
import pytest
import torch

from edge_rec.checkpoint.checkpoint import prompter_for
from edge_rec.checkpoint.opening import open_checkpoint
from edge_rec.compression.calibration import calibration_samples
from edge_rec.compression.ranks import parameters, share_budget
from edge_rec.compression.steps import refit_and_truncate as anchored
from edge_rec.compression.steps.narrow import most_needed, restricted
from edge_rec.conversion.options import ConvertOptions
from edge_rec.runtime.files.gguf_file import read_gguf
from tests.support.models import CODES, TITLES, factor, random_checkpoint, to_gguf
from tests.support.oracles import (
    ENGINES,
    TOKENS,
    engine_log_probs,
    inputs_of,
    load_with_transformers,
    torch_log_probs,
)


def model_of(folder):
    return open_checkpoint(str(folder)).model()


@torch.no_grad()
def test_anchored_is_reduced_rank_regression_on_the_dense_outputs(dense, dataset, tmp_path):
    found = open_checkpoint(str(factor(dense, dataset, tmp_path / "c", method="anchored")))
    samples = calibration_samples(prompter_for(found, dataset, TITLES), dataset, 32, 0)
    original, expected = load_with_transformers(dense), load_with_transformers(dense)
    for name, layer in expected.model.layers.named_modules(prefix="model.layers"):
        if isinstance(layer, torch.nn.Linear):
            w = layer.weight.double().numpy()
            x, drifted = (inputs_of(model, name, samples) for model in (original, expected))
            # The ridge towards W is so many more samples, on which the two models agree.
            extra = np.diag(np.sqrt(anchored.RIDGE * (drifted**2).sum(1)))
            x, drifted = np.hstack([x, extra]), np.hstack([drifted, extra])
            fit = np.linalg.lstsq(drifted.T, (w @ x).T)[0].T
            u = np.linalg.svd(fit @ drifted, full_matrices=False)[0][
                :, : found.metadata.ranks.get(name)
            ]
            layer.weight.copy_(torch.from_numpy(u @ u.T @ fit))
    np.testing.assert_allclose(
        torch_log_probs(found.model(), TOKENS), torch_log_probs(expected, TOKENS), atol=0.01
    )


def test_the_budget_goes_where_brute_force_puts_it_and_a_full_layer_stays_dense():
    shapes = dict.fromkeys("abc", (16, 16))
    losses = {
        n: [s * 0.6**rank for rank in range(17)] for n, s in zip("abc", (1e4, 9, 1), strict=True)
    }
    options = (dict(zip("abc", r, strict=True)) for r in product([2, 4, 6, None], repeat=3))
    stated = ({name: rank for name, rank in ranks.items() if rank} for ranks in options)
    fitting = [ranks for ranks in stated if parameters(shapes, ranks) <= 0.7 * 768]
    best = min(fitting, key=lambda ranks: sum(losses[name][r] for name, r in ranks.items()))
    assert share_budget(shapes, losses, 0.7, 2) == best == {"b": 6, "c": 2}


def test_a_layer_without_effect_gives_its_rank_to_the_others(dataset, tmp_path):
    folder = random_checkpoint(tmp_path / "dense", dataset)
    model = load_with_transformers(folder)
    model.model.layers[0].mlp.down_proj.weight.data *= 1e-4
    model.save_pretrained(folder)
    small = factor(folder, dataset, tmp_path / "c", method="anchored", keep=0.75, rank_multiple=8)
    checkpoint = open_checkpoint(str(small))
    ranks = checkpoint.metadata.ranks
    idle, working = (
        [ranks.get(f"model.layers.{n}.mlp.{p}_proj", 128) for p in ("gate", "up", "down")]
        for n in (0, 1)
    )
    assert max(idle) <= 16 and min(working) >= 64
    assert len(ranks) < 14 and 0.7 < checkpoint.provenance["compression"]["kept"] <= 0.75
    served = engine_log_probs(to_gguf(small, dataset, tmp_path / "m.gguf"), "ggml")
    np.testing.assert_allclose(served, torch_log_probs(checkpoint.model(), TOKENS), atol=1e-4)


def test_each_method_comes_nearer_to_the_dense_model(trained_on_codes, dataset, tmp_path):
    prompter = prompter_for(open_checkpoint(str(trained_on_codes)), dataset, CODES)
    sequences = [s.tokens for s in calibration_samples(prompter, dataset, 20, 1)]

    def log_probs(folder):
        model = model_of(folder)
        return np.concatenate([torch_log_probs(model, tokens)[:-1] for tokens in sequences])

    expected, divergences = log_probs(trained_on_codes), {}
    for method, minutes in [(m, None) for m in ("od-llm", "anchored", "distill", "narrow")] + [
        ("narrow", 5)
    ]:
        out = tmp_path / f"{method}-{minutes}"
        factor(trained_on_codes, dataset, out, CODES, method=method, keep=0.3, minutes=minutes)
        divergences[out.name] = (np.exp(expected) * (expected - log_probs(out))).sum(1).mean()
    od_llm, closed_form, distilled, narrowed, narrowed_and_distilled = divergences.values()
    assert od_llm > closed_form > distilled and narrowed > narrowed_and_distilled, divergences
    np.testing.assert_allclose(
        torch_log_probs(load_with_transformers(out), sequences[0]),
        torch_log_probs(model_of(out), sequences[0]),
        atol=1e-5,
    )


def test_distillation_never_sees_a_target(trained_on_codes, dataset, tmp_path):
    changed = replace(
        dataset, sequences={u: (*s[:-2], "6", "6") for u, s in dataset.sequences.items()}
    )
    weights = []
    for number, data in enumerate((dataset, changed)):
        out = factor(
            trained_on_codes, data, tmp_path / str(number), CODES, method="distill", minutes=99
        )
        weights.append((out / "factored-rest.safetensors").read_bytes())
    assert weights[0] == weights[1]


def test_too_few_minutes_leave_the_closed_form_and_say_so(cli, dense, data, tmp_path):
    flags = ("--method", "distill", "--minutes", 0.001, "--keep", 0.8, "--calibration", 16)
    outcome = cli("compress", dense, "--data", data, *flags, "--out", tmp_path, "--json")
    assert "training" not in outcome.json and "closed form alone" in outcome.err


@pytest.mark.parametrize("size", [1, 3])
def test_narrow_drops_the_group_that_brute_force_would(size):
    torch.manual_seed(0)
    x = torch.randn(6 * size, 6 * size).double() @ torch.randn(6 * size, 200).double()
    weight = torch.randn(5, 6 * size).double()

    def fit(groups):
        kept = torch.tensor([group * size + at for group in groups for at in range(size)])
        solution = torch.linalg.lstsq(x[kept].T, (weight @ x).T).solution.T
        assert torch.allclose(restricted(weight, x @ x.T, kept), solution)
        return (weight @ x - solution @ x[kept]).norm()

    assert tuple(most_needed(weight, x @ x.T, 6, 5)) == min(combinations(range(6), 5), key=fit)


@pytest.mark.parametrize(
    ("family", "heads"), [("llama", 4), ("mistral", 4), ("qwen2", 8), ("qwen3", 4)]
)
def test_a_narrow_model_is_an_ordinary_one_everywhere(dataset, tmp_path, family, heads):
    folder = random_checkpoint(tmp_path / "dense", dataset, family, head_dim=16)
    small = factor(folder, dataset, tmp_path / "c", method="narrow", keep=0.5, rank_multiple=32)
    model, whole = load_with_transformers(small), load_with_transformers(folder)
    assert model.config.num_attention_heads == heads
    told = open_checkpoint(str(small)).provenance["compression"]
    matrices = (
        sum(p.numel() for p in m.model.layers.parameters() if p.ndim > 1) for m in (model, whole)
    )
    assert 0.4 < told["kept"] == next(matrices) / next(matrices) <= 0.5
    path = to_gguf(small, dataset, tmp_path / "m.gguf")
    for engine in ENGINES:
        np.testing.assert_allclose(
            engine_log_probs(path, engine), torch_log_probs(model, TOKENS), atol=1e-4
        )


@pytest.mark.parametrize("method", ["anchored", "narrow"])
def test_a_budget_that_cannot_be_met_is_refused(cli, dense, data, tmp_path, method):
    flags = ("--method", method, "--keep", 0.05, "--out", tmp_path / "c")
    assert cli("compress", dense, "--data", data, *flags).refused("cannot be met")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("tied", [False, True])
def test_factored_tables_are_served_and_merged_exactly(dataset, tmp_path, tied):
    folder = random_checkpoint(tmp_path / "dense", dataset, tie_word_embeddings=tied)
    model = load_with_transformers(folder)
    for table in (model.model.embed_tokens.weight, model.lm_head.weight):  # Of rank 24.
        table.data = table.data[:, :24] @ torch.randn(24, 128) / 5
    model.save_pretrained(folder)
    small = factor(
        folder,
        dataset,
        tmp_path / "c",
        method="anchored",
        keep=1,
        keep_tables=0.5,
        rank_multiple=32,
    )
    expected = torch_log_probs(model, TOKENS)
    path = to_gguf(small, dataset, tmp_path / "m.gguf")
    merged = to_gguf(
        small, dataset, tmp_path / "merged.gguf", options=ConvertOptions(quant="f32", merge=True)
    )
    np.testing.assert_allclose(engine_log_probs(path, "ggml"), expected, atol=2e-3)
    np.testing.assert_allclose(engine_log_probs(merged, "llama"), expected, atol=2e-3)
    tables = [
        t.size for name, t in read_gguf(path).tensors.items() if name.startswith(("tok", "output."))
    ]
    assert sum(tables) <= 0.5 * 4 * model.lm_head.weight.numel() * (1 if tied else 2)
