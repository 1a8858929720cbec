import json
import re
from pathlib import Path

import pytest

from edge_rec.study.plan import read_study

ROOT = Path(__file__).parents[2]
VARIANTS = """
[[variant]]
quant = ["f16", "q4_0"]
[[variant]]
method = "od-llm"
calibration = 40
quant = "q8_0"
"""


@pytest.fixture
def study(data, tmp_path):
    def write(text='[model]\nrecipe = "model.toml"', variants=VARIANTS):
        (tmp_path / "model.toml").write_text("width = 128\nfeed_forward = 128\nepochs = 4")
        (tmp_path / "variants.toml").write_text(variants)
        (tmp_path / "s.toml").write_text(f'data = "{data}"\nvariants = "variants.toml"\n{text}')
        return tmp_path / "s.toml"

    return write


def steps_run(outcome):
    return re.findall(
        r"^(Training|Compressing|Writing \S+|Evaluating \S+?)\b.*took", outcome.err, re.M
    )


def test_a_study_goes_to_a_table_and_redoes_only_what_changed(cli, study, tmp_path):
    out = tmp_path / "out"
    result = cli("run", study(), "--out", out, "--json").json
    assert [(row["name"], row["engine"]) for row in result["runs"]] == [
        ("dense-f16", "ggml"),
        ("dense-q4_0", "ggml"),
        ("od-llm-0.5-c40-q8_0", "ggml"),
        ("dense-f16-llama", "llama"),
        ("popularity", None),
        ("markov", None),
    ]
    assert result == json.loads((out / "comparison.json").read_text())

    again = cli("run", study(), "--out", out)
    assert steps_run(again) == []
    assert max(map(len, again.out.splitlines())) <= 80 and "…" not in again.out
    headings = ("HR@5", "HR@10", "NDCG@5", "NDCG@10", "95% interval", "file", "memory", "p95 ms")
    assert all(heading in again.out for heading in headings)
    assert f"{result['runs'][2]['delta']:+.4f}" in again.out

    (out / "gguf" / "dense-q4_0.gguf").write_bytes(b"damaged")
    changed = cli("run", study(variants=VARIANTS + "keep = 0.75"), "--out", out)
    assert [step.split()[0] for step in steps_run(changed)] == [
        "Writing",
        "Compressing",
        "Writing",
        "Evaluating",
    ]


@pytest.mark.parametrize("key", ["checkpoint", "base"])
def test_a_study_can_start_from_a_pretrained_model(cli, study, dense, tmp_path, key):
    text = f'baselines = []\nalso_on_llama = []\n[model]\n{key} = "{dense}"\n[protocol]\nusers = 3'
    outcome = cli("run", study(text, "[[variant]]"), "--out", tmp_path / "out", "--json")
    [row] = outcome.json["runs"]
    assert (row["users"], row["provenance"]["source"]) == (3, "dense")
    assert ("training" in row["provenance"]) == (key == "base")


@pytest.mark.parametrize(
    ("text", "variants", "cause"),
    [
        ("[protocol]\nbeam = 5", VARIANTS, "Did you mean 'beams'?"),
        ('also_on_llama = ["dense-q8_0"]', VARIANTS, "'dense-q8_0'"),
        ('[model]\nrecipe = "gone.toml"', VARIANTS, "gone.toml"),
        ("", "[[variant]]\nkeep = 0.5", "without a method"),
        ("", '[[variant]]\nquant = "q3"', "variant.1.quant"),
    ],
)
def test_a_slip_is_found_before_any_work(cli, study, tmp_path, text, variants, cause):
    assert cli("run", study(text, variants), "--out", tmp_path / "out").refused(cause)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("path", sorted(ROOT.glob("eval/*.toml")), ids=lambda path: path.name)
def test_the_shipped_studies_are_valid(path):
    assert read_study(path).variants


def test_the_demo_ends_with_the_table_and_one_customer(cli, tmp_path, monkeypatch):
    def shortened(path):
        study = read_study(path)
        protocol = study.settings.protocol.model_copy(update={"users": 20})
        settings = study.settings.model_copy(update={"protocol": protocol})
        recipe = study.recipe.model_copy(update={"minutes": 0.1})
        return type(study)(study.folder, settings, recipe, study.variants, study.on_llama)

    monkeypatch.setattr("edge_rec.study.run.read_study", shortened)
    shown = cli("demo", "--out", tmp_path).out
    assert shown.startswith("shop (synthetic): 20 users")
    example = cli("demo", "--out", tmp_path, "--json").json["example"]
    history = [item["id"] for item in example["history"]]
    served = cli("recommend", example["file"], *history, "--engine", "ggml", "--json").json
    assert served == {"items": example["items"], "synthetic": True}
    assert all(item["title"] in shown for item in example["history"] + example["items"])
