import json
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from edge_rec.checkpoint.checkpoint import prompter_for
from edge_rec.checkpoint.opening import open_checkpoint
from edge_rec.compression.calibration import calibration_samples
from edge_rec.compression.compress import samples_for
from edge_rec.compression.lowrank import DAMPING
from edge_rec.compression.options import CompressOptions
from edge_rec.core import progress
from edge_rec.core.errors import UserError
from edge_rec.distill.examples import IGNORED
from edge_rec.runtime.options import Answering
from tests.support.models import TITLES, factor
from tests.support.oracles import TOKENS, inputs_of, load_with_transformers, torch_log_probs


@torch.no_grad()
@pytest.mark.parametrize("method", ["svd", "whiten", "od-llm"])
def test_each_method_equals_its_formulas_written_out_plainly(
    dense, dataset, tmp_path, method, monkeypatch
):
    monkeypatch.setattr("edge_rec.compression.grams.BAND", 24)
    found = open_checkpoint(str(factor(dense, dataset, tmp_path / "c", method=method, keep=0.3)))
    samples = calibration_samples(prompter_for(found, dataset, TITLES), dataset, 32, 0)
    original, expected = load_with_transformers(dense), load_with_transformers(dense)
    for name, layer in expected.model.layers.named_modules(prefix="model.layers"):
        if not isinstance(layer, torch.nn.Linear):
            continue
        w = layer.weight.double().numpy()
        (m, n), s = w.shape, np.eye(w.shape[1])
        rank = 3 * m * n // (10 * (m + n))
        if method != "svd":
            x = inputs_of(original, name, samples)
            s = np.linalg.cholesky(x @ x.T + DAMPING * (x**2).sum() / n * s)
        u, sigma, vt = np.linalg.svd(w @ s)
        left, right = u[:, :rank], sigma[:rank, None] * vt[:rank] @ np.linalg.inv(s)
        if method == "od-llm":
            drifted = inputs_of(expected, name, samples)
            d = right @ drifted
            left = w @ drifted @ d.T @ np.linalg.inv(d @ d.T)
        layer.weight.copy_(torch.from_numpy(left @ right))
        assert found.metadata.ranks[name] == rank
    np.testing.assert_allclose(
        torch_log_probs(found.model(), TOKENS), torch_log_probs(expected, TOKENS), atol=0.01
    )


def test_calibration_never_sees_a_target(dense, dataset):
    prompter = prompter_for(open_checkpoint(str(dense)), dataset, TITLES)
    changed = replace(
        dataset, sequences={u: (*s[:-2], "6", "6") for u, s in dataset.sequences.items()}
    )
    samples = calibration_samples(prompter, dataset, 40, 0)
    assert samples == calibration_samples(prompter, changed, 40, 0)
    assert samples != calibration_samples(prompter, dataset, 40, 1)
    assert len(samples) == 40 and max(len(sample.tokens) for sample in samples) <= 200


def test_a_model_that_writes_lists_is_calibrated_on_whole_lists(dense, dataset):
    checkpoint, options = open_checkpoint(str(dense)), CompressOptions(calibration=40)
    prompter = prompter_for(checkpoint, dataset, TITLES)
    titles = {title.strip() for title in dataset.titles.values()}
    samples = samples_for(options, prompter, dataset, Answering(search="list", k=7))
    assert len(samples) >= 40
    for sample in samples:
        answer = [token for token in sample.labels if token != IGNORED]
        written = checkpoint.tokenizer.inner.decode(answer).splitlines()
        assert len(written) == 7 and {line.strip() for line in written} <= titles
        assert sample.tokens[-len(answer) :] == answer


@pytest.mark.parametrize("method", ["od-llm", "fisher"])
def test_one_sample_gives_finite_weights_and_a_warning(cli, dense, data, tmp_path, method):
    flags = ("--calibration", 1, "--rank-multiple", 1, "--out", tmp_path / "c", "--json")
    outcome = cli("compress", dense, "--data", data, "--method", method, *flags)
    assert 0.48 < outcome.json["kept"] <= 0.5
    assert " calibration sample(s) with" in outcome.err
    assert np.isfinite(torch_log_probs(open_checkpoint(str(tmp_path / "c")).model(), TOKENS)).all()


@pytest.mark.parametrize("keep", [0, 50, -1, "nan"])
def test_keep_must_be_a_share(cli, dense, data, tmp_path, keep):
    outcome = cli("compress", dense, "--data", data, "--keep", keep, "--out", tmp_path / "c")
    assert outcome.refused("share", "between 0 and 1")
    assert not list(tmp_path.iterdir())


def test_the_input_is_neither_overwritten_nor_factored_twice(cli, dense, factored, data, tmp_path):
    assert cli("compress", dense, "--data", data, "--out", dense).refused("would be lost")
    assert cli("compress", factored, "--data", data, "--out", tmp_path).refused(
        "already compressed"
    )


def test_a_new_process_loads_the_same_model(factored, dense, tmp_path):
    script = (
        "import sys, torch; from edge_rec.checkpoint.opening import open_checkpoint\n"
        "model = open_checkpoint(sys.argv[1]).model()\n"
        f"torch.save((model(torch.tensor([{TOKENS}])).logits, model.num_parameters()), sys.argv[2])"
    )
    subprocess.run([sys.executable, "-c", script, factored, tmp_path / "seen"], check=True)
    logits, count = torch.load(tmp_path / "seen")
    checkpoint = open_checkpoint(str(factored))
    assert torch.allclose(logits, checkpoint.model()(torch.tensor([TOKENS])).logits, atol=1e-6)
    told = checkpoint.provenance["compression"]
    saved = told["dense_layer_parameters"] - told["layer_parameters"]
    assert count == load_with_transformers(dense).num_parameters() - saved


def test_transformers_cannot_mistake_factors_for_a_dense_model(factored):
    with pytest.raises(OSError, match=r"model\.safetensors"):
        AutoModelForCausalLM.from_pretrained(factored)


def test_a_stopped_compression_resumes_at_its_block(dense, dataset, tmp_path):
    totals = []

    @contextmanager
    def stopping_once(title, total, unit):
        def update(done, note):
            if len(totals) == 1 and done >= 1:
                raise KeyboardInterrupt

        totals.extend([total] * title.startswith("Compressing"))
        yield update

    with progress.shown_on(stopping_once):
        with pytest.raises(KeyboardInterrupt):
            factor(dense, dataset, tmp_path / "broken")
        assert [path.name for path in tmp_path.iterdir()] == ["broken.resume"]
        with pytest.raises(UserError, match="other settings"):
            factor(dense, dataset, tmp_path / "broken", keep=0.4)
        resumed = factor(dense, dataset, tmp_path / "broken")
    assert totals == [2, 1]
    unbroken = factor(dense, dataset, tmp_path / "unbroken")
    assert open_checkpoint(str(resumed)).digest == open_checkpoint(str(unbroken)).digest
    assert not (tmp_path / "broken.resume").exists()


def test_calibration_is_causal_whatever_attention_the_config_asks_for(dense, dataset, tmp_path):
    config = shutil.copytree(dense, tmp_path / "eager") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"attn_implementation": "eager"}))
    usual, eager = (factor(f, dataset, tmp_path / f"from-{f.name}") for f in (dense, config.parent))
    last = "factored-001.safetensors"
    assert (usual / last).read_bytes() == (eager / last).read_bytes()
