"""fisher: factors weighted by gradients, and the refinement of each block."""

import logging
import re
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from edge_rec import UserError, api
from edge_rec.checkpoint.checkpoint import prompter_for
from edge_rec.checkpoint.opening import open_checkpoint
from edge_rec.checkpoint.tensor_cache import TensorCache
from edge_rec.compression import backward, kfac
from edge_rec.compression.calibration import calibration_samples
from edge_rec.compression.compress import compress, samples_for
from edge_rec.compression.estimate import compression_estimate
from edge_rec.compression.options import CompressOptions
from edge_rec.core import progress
from edge_rec.prompts.options import PromptOptions
from edge_rec.runtime.options import Answering
from tests.support.models import CODES, factor, random_checkpoint, to_gguf
from tests.support.oracles import TOKENS, engine_log_probs, torch_log_probs


class Products(TorchDispatchMode):
    """This counts the operations of all matmuls."""

    operations = 0

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        if function.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
            self.operations += 2 * arguments[-2].numel() * arguments[-1].shape[1]
        return function(*arguments, **named or {})


def log_probs_of(folder, tokens=TOKENS):
    return torch_log_probs(open_checkpoint(str(folder)).model(), tokens)


@pytest.mark.parametrize("shape", [(6, 10), (10, 6), (8, 8)])
def test_the_factors_are_the_truncated_svd_of_r_w_s(shape):
    rng = np.random.default_rng(0)
    w = rng.normal(size=shape)
    g, x = (rng.normal(size=(200, n)) @ rng.normal(size=(n, n)) for n in shape)
    sums = kfac.LayerStatistics(torch.from_numpy(w))
    for part in (slice(50), slice(50, None)):
        given = [torch.from_numpy(t[part]) for t in (x, x @ w.T, g @ w, g, np.ones(200))]
        sums.add(*given[:2], given[2] if sums.is_tall else None, *given[3:])
    found = sums.factors(200)

    def root(gram, share):
        return np.linalg.cholesky(
            (1 - share) * gram + share * np.eye(len(gram)) * gram.trace() / len(gram)
        )

    weights = np.linalg.norm(g, axis=1) / np.linalg.norm(x, axis=1)
    s = root(x.T * weights @ x / weights.sum(), kfac.INPUT_SHRINKAGE)
    r = root(g.T @ g / len(g), kfac.GRADIENT_SHRINKAGE).T
    u, sigma, vt = np.linalg.svd(r @ w @ s, full_matrices=False)
    left, right = found.truncated(3)
    np.testing.assert_allclose(
        left @ right,
        np.linalg.solve(r, u[:, :3] * sigma[:3] @ vt[:3]) @ np.linalg.inv(s),
        atol=1e-8,
    )
    np.testing.assert_allclose(found.energy, sigma**2, rtol=1e-8)
    # Each factor carries the root of a component's size.
    sizes = np.linalg.norm(right.numpy() @ s, axis=1) / left.norm(dim=0).numpy()
    np.testing.assert_allclose(sizes, sizes[0])


def test_the_gradients_are_those_of_a_backward_pass_through_the_whole_model(
    dataset, tmp_path, monkeypatch
):
    dense = random_checkpoint(tmp_path / "dense", dataset, "qwen2", num_hidden_layers=3)
    seen, last = [], backward._last_gradients

    def noting(job, stream):
        seen.append((stream.batches, [*(found := last(job, stream))]))
        return found

    added = []
    add = kfac.LayerStatistics.add
    monkeypatch.setattr(backward, "_last_gradients", noting)
    monkeypatch.setattr(backward, "_SKIPPED_SHARE", 0)
    monkeypatch.setattr(
        kfac.LayerStatistics, "add", lambda *given: added.append(given[1:]) or add(*given)
    )
    factor(dense, dataset, tmp_path / "c", CODES, method="fisher", calibration=2)
    [([batch], [gradient])] = seen
    model, held = open_checkpoint(str(dense)).model(), {}
    layer = model.model.layers[0].self_attn.k_proj
    layer.register_forward_hook(lambda _, x, y: held.update(x=x[0], y=y))
    model.model.norm.register_forward_pre_hook(lambda _, given: held.update(last=given[0]))
    model(batch.tokens[batch.grid])
    rows, size = batch.grid.flatten(), len(batch.tokens)
    at_cells = gradient.new_zeros(len(rows), gradient.shape[1]).index_copy(0, batch.cells, gradient)
    [wanted] = torch.autograd.grad(held["last"], held["y"], at_cells.view_as(held["last"]))
    x, y, wanted = (t.flatten(0, 1) for t in (held["x"], held["y"] - layer.bias, wanted))
    summed = wanted.new_zeros(size, wanted.shape[1]).index_add(0, rows, wanted)
    found_x, found_y, _, found, _ = added[-6]
    torch.testing.assert_close(
        [found_x, found_y, found], [x[batch.cells], y[batch.cells], summed], atol=1e-5, rtol=1e-3
    )


def test_it_is_the_default_and_each_part_brings_it_nearer_than_the_papers_method(
    trained_on_codes, dataset, data, tmp_path, monkeypatch, caplog
):
    prompter = prompter_for(open_checkpoint(str(trained_on_codes)), dataset, CODES)
    sequences = [s.tokens for s in calibration_samples(prompter, dataset, 20, 1)]

    def log_probs(folder):
        model = open_checkpoint(str(folder)).model()
        return np.concatenate([torch_log_probs(model, tokens)[:-1] for tokens in sequences])

    wanted, divergences = log_probs(trained_on_codes), []
    for n, options in enumerate([{"method": "od-llm"}, {"minutes": 1e-6}, {}]):
        result = api.compress(
            trained_on_codes, data, out := tmp_path / str(n), keep=0.3, rank_multiple=1, **options
        )
        divergences.append((np.exp(wanted) * (wanted - log_probs(out))).sum(1).mean())
    assert divergences == sorted(divergences, reverse=True) and "left unrefined" in caplog.text
    assert result["method"] == "fisher" and 0.29 < result["kept"] <= 0.3
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1", "2"]


def test_gradients_in_bfloat16_keep_the_model_as_near(
    trained_on_codes, dataset, data, tmp_path, monkeypatch
):
    monkeypatch.setattr("edge_rec.checkpoint.checkpoint._LARGE", 0)
    prompter = prompter_for(open_checkpoint(str(trained_on_codes)), dataset, CODES)
    texts, divergences = [s.tokens for s in calibration_samples(prompter, dataset, 16, 1)], []
    dense = np.concatenate([log_probs_of(trained_on_codes, tokens) for tokens in texts])
    for halved in (False, True):
        monkeypatch.setattr("edge_rec.distill.forward.multiplies_bfloat16", lambda _, h=halved: h)
        api.compress(
            trained_on_codes, data, out := tmp_path / str(halved), calibration=8, rank_multiple=8
        )
        found = np.concatenate([log_probs_of(out, tokens) for tokens in texts])
        divergences.append((np.exp(dense) * (dense - found)).sum())
    assert divergences[0] != divergences[1] < 1.5 * divergences[0]


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_a_layer_without_effect_gives_its_rank_to_the_others(dataset, tmp_path, family):
    folder = random_checkpoint(
        tmp_path / "dense",
        dataset,
        family,
        head_dim=16,
        query_pre_attn_scalar=16,
        sliding_window=8 if "gemma" in family else None,
    )
    model = open_checkpoint(str(folder)).model()
    model.model.layers[0].self_attn.q_norm.weight.data[:] = -1 if "gemma" in family else 0
    model.save_pretrained(folder)
    small = factor(
        folder,
        dataset,
        tmp_path / "c",
        CODES,
        method="fisher",
        keep=0.7,
        rank_multiple=8,
        calibration=8,
    )
    ranks = open_checkpoint(str(small)).metadata.ranks
    assert (
        ranks["model.layers.0.self_attn.q_proj"]
        == 8
        < ranks.get("model.layers.0.self_attn.v_proj", 99)
    )
    served = engine_log_probs(to_gguf(small, dataset, tmp_path / "m.gguf", prompt=CODES), "ggml")
    np.testing.assert_allclose(served, log_probs_of(small), atol=5e-3)


@pytest.mark.parametrize("stage", ["Forward pass", "Backward pass", "Compressing by fisher"])
def test_a_stopped_run_carries_on_to_the_same_weights(trained_on_codes, data, tmp_path, stage):
    options, totals = {"calibration": 8, "rank_multiple": 8}, []

    @contextmanager
    def stopping_once(title, total, unit):
        def update(done, note):
            if title == stage and done == 1 and len(totals) == 1:
                raise KeyboardInterrupt

        totals.extend([total] * (title == stage))
        yield update

    with progress.shown_on(stopping_once):
        with pytest.raises(KeyboardInterrupt):
            api.compress(trained_on_codes, data, tmp_path / "stopped", **options)
        api.compress(trained_on_codes, data, tmp_path / "stopped", **options)
    api.compress(trained_on_codes, data, tmp_path / "whole", **options)
    assert totals == [2, 1]
    np.testing.assert_array_equal(
        *(log_probs_of(tmp_path / n, TOKENS[:3]) for n in ("stopped", "whole"))
    )


def test_plain_scoring_preserves_the_forced_tokens_too(trained_on_titles, dataset, data, tmp_path):
    prompter = prompter_for(open_checkpoint(str(trained_on_titles)), dataset, PromptOptions())
    texts = [sample.tokens for sample in calibration_samples(prompter, dataset, 8, 1)]
    dense, divergences = np.concatenate([log_probs_of(trained_on_titles, t) for t in texts]), {}
    for scoring in ("plain", "catalogue"):
        options = CompressOptions(keep=0.3, rank_multiple=1, calibration=32, scoring=scoring)
        given = {
            "prompt": PromptOptions(),
            "options": options,
            "tensor_cache": TensorCache(tmp_path),
        }
        compress(
            open_checkpoint(str(trained_on_titles)), dataset, out := tmp_path / scoring, **given
        )
        found = np.concatenate([log_probs_of(out, tokens) for tokens in texts])
        divergences[scoring] = (np.exp(dense) * (dense - found)).sum()
        assert open_checkpoint(str(out)).metadata.answering["scoring"] == scoring
    assert divergences["plain"] < divergences["catalogue"]


@pytest.mark.parametrize("method", ["fisher", "od-llm"])
def test_the_estimate_counts_the_operations_within_a_factor_of_two(
    trained_on_codes, dataset, data, tmp_path, method
):
    checkpoint, options = (
        open_checkpoint(str(trained_on_codes)),
        CompressOptions(method=method, rank_multiple=8),
    )
    prompter = prompter_for(checkpoint, dataset, CODES)
    samples = samples_for(options, prompter, dataset, Answering())
    estimate = compression_estimate(checkpoint, samples, options)
    with Products() as counter:
        api.compress(trained_on_codes, data, tmp_path / "out", **options.keywords)
    assert 0.5 < (estimate.operations + estimate.float64_operations) / counter.operations < 2


def test_a_long_run_says_what_it_takes_and_one_that_cannot_fit_is_refused(
    dense, data, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("edge_rec.checkpoint.estimate._LONG", 0)
    with caplog.at_level(logging.INFO, "edge_rec"):
        api.compress(dense, data, tmp_path / "out", method="svd")
    assert re.search(
        r"out should take about 1 min, \d+ MB of memory and [\d.]+ .B of disk", caplog.text
    )
    with monkeypatch.context() as patch:
        patch.setattr("edge_rec.checkpoint.estimate.memory_bytes", lambda: (10**8, 10**8))
        for step in (api.compress, api.convert):
            with pytest.raises(UserError, match="of memory, and the cpu device has 100 MB"):
                step(dense, data, tmp_path / "other")
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(UserError, match="of disk"):
        api.compress(dense, data, tmp_path / "other")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
