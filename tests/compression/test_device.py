"""--device, as far as it can be tested without a GPU."""

import json

import numpy as np
import pytest
import torch

from edge_rec import UserError, api
from edge_rec.checkpoint.opening import open_checkpoint
from edge_rec.training.pretrained import load_for_tuning, uses_bfloat16
from edge_rec.training.recipe import FineTuneRecipe
from tests.support.oracles import TOKENS, torch_log_probs
from tests.support.processes import start

SMALL = {"calibration": 4, "rank_multiple": 8}
COMPRESSIONS = {
    "cuda": [
        {"method": "fisher"},
        {"method": "od-llm", "keep_tables": 0.5},
        {"method": "narrow"},
        {"method": "shallow"},
    ],
    "mps": [{"method": "fisher"}, {"method": "anchored"}, {"method": "narrow"}],
}


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_an_emulated_gpu_gives_the_cpus_models(trained_on_titles, data, tmp_path, kind):
    given, methods = [str(trained_on_titles), str(data)], COMPRESSIONS[kind]
    commands = [("compress", [*given, f"{tmp_path}/{n}"], SMALL | m) for n, m in enumerate(methods)]
    rounding = {"rounding": "gptq"} if kind == "cuda" else {"rounding": "learned", "minutes": 0.08}
    commands.append(
        ("convert", [*given, f"{tmp_path}/m.gguf"], {"quant": "q4_0", "calibration": 8} | rounding)
    )
    process = start(kind, json.dumps(commands), module="tests.support.emulated_gpu")
    assert not process.wait(), process.communicate()[1]
    for n, method in enumerate(methods):
        api.compress(*given, on_cpu := tmp_path / f"cpu-{n}", **SMALL | method)
        found, wanted = (open_checkpoint(str(f)).model() for f in (tmp_path / str(n), on_cpu))
        np.testing.assert_allclose(
            *(torch_log_probs(m, TOKENS[:3]) for m in (found, wanted)), atol=0.05
        )
    assert (tmp_path / "m.gguf").exists()


def test_training_keeps_its_tensors_on_an_emulated_gpu(dense, data, tmp_path):
    """The emulation has no autocast, so the recipe is at float32."""
    (recipe := tmp_path / "r.toml").write_text(
        'teacher = true\nlora_rank = 4\nprecision = "float32"'
    )
    tuning = {"base": str(dense), "teacher": f"{tmp_path}/small", "recipe": str(recipe)}
    models = {"small": {}, "titles": tuning, "items": tuning | {"item_format": "atomic"}}
    commands = [
        ("train", [str(data), f"{tmp_path}/{name}"], {"minutes": 0.05} | options)
        for name, options in models.items()
    ]
    process = start("mps", json.dumps(commands), module="tests.support.emulated_gpu")
    assert not process.wait(), process.communicate()[1]
    for name in models:
        model = open_checkpoint(str(tmp_path / name)).model()
        assert all(weight.isfinite().all() for weight in model.parameters())


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
@pytest.mark.parametrize("command", ["compress", "convert", "run"])
def test_a_missing_gpu_is_refused(cli, dense, data, tmp_path, command):
    outcome = cli(command, dense, "--data", data, "--device", "cuda", "--out", tmp_path / "out")
    assert outcome.refused("no cuda device")


def test_running_out_of_memory_is_a_clear_error(dense, data, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "edge_rec.compression.blockwise.Reduction.write", lambda *_: torch.empty(2**55)
    )
    with pytest.raises(UserError, match="ran out of memory"):
        api.compress(dense, data, tmp_path / "out", method="svd")


def test_lora_on_a_gpu_holds_the_layers_in_16_bits(dense):
    assert uses_bfloat16(FineTuneRecipe(lora_rank=4), "cuda")
    assert not uses_bfloat16(FineTuneRecipe(lora_rank=4), "cpu")
    assert not uses_bfloat16(FineTuneRecipe(lora_rank=4, precision="float32"), "cuda")
    checkpoint = open_checkpoint(str(dense))
    model, _ = load_for_tuning(checkpoint, FineTuneRecipe(lora_rank=4, precision="bfloat16"), [])
    held = sum(weight.nbytes for weight in model.model.layers.parameters())
    assert held == pytest.approx(2 * checkpoint.layer_parameters, rel=0.01)
