"""`run` without a study."""

from dataclasses import replace

import numpy as np
import pytest

from edge_rec.checkpoint.opening import open_checkpoint
from edge_rec.conversion.read_back.checkpoint import read_back
from edge_rec.evaluation.runs.folder import read_run
from edge_rec.prompts.options import PromptOptions
from edge_rec.study.plan import plan
from edge_rec.study.study_file import StudyFile, checked_study, read_study
from tests.support.datasets import write_dataset
from tests.support.models import TITLES, random_checkpoint, sentencepiece_tokenizer, to_gguf
from tests.support.oracles import TOKENS, load_with_transformers, prompter_of, torch_log_probs

pytestmark = pytest.mark.usefixtures("quick")

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (
            "llama",
            {"attention_bias": True, "rope_parameters": LLAMA3, "max_position_embeddings": 2**17},
        ),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {"head_dim": 32}),
        ("mistral", {}),
    ],
)
def test_a_gguf_file_reads_back_as_its_checkpoint(dataset, tmp_path, family, settings):
    tokenizer = sentencepiece_tokenizer(dataset, tmp_path / "c") if family == "mistral" else None
    folder = random_checkpoint(tmp_path / "c", dataset, family, tokenizer, **settings)
    read_back(to_gguf(folder, dataset, tmp_path / "a.gguf"), dataset, TITLES, tmp_path / "back")
    found = torch_log_probs(open_checkpoint(str(tmp_path / "back")).model(), TOKENS)
    np.testing.assert_allclose(
        found, torch_log_probs(load_with_transformers(folder), TOKENS), atol=1e-4
    )
    to_gguf(tmp_path / "back", dataset, tmp_path / "b.gguf", prompt=PromptOptions())
    first, second = (prompter_of(tmp_path / f"{name}.gguf") for name in "ab")
    assert first.prompt(range(20)).tokens == second.prompt(range(20)).tokens


def test_a_gguf_file_of_any_name_goes_to_a_verdict(cli, dense, dataset, data, tmp_path):
    path = to_gguf(
        dense, dataset, tmp_path / "sha256-1f", "q8_0", PromptOptions(item_format="semantic")
    )
    outcome = cli("run", path, "--data", data, "--users", 4, "--out", tmp_path / "out", "--json")
    assert "SVD alone" in outcome.json["verdict"]["text"] and not outcome.json["failed"]
    assert "is quantized (q8_0)" in " ".join(outcome.err.split())


def test_what_is_missing_is_named(cli, dense, factored_gguf, data, tmp_path):
    out = ("--out", tmp_path / "out")
    assert cli("run", dense, *out).refused("is a model", "--data")
    assert cli("run", "owner/model", *out).refused("does not exist", "--data")
    assert cli("run", "gmaes", *out).refused("Found no dataset", "games")
    assert cli("run", factored_gguf, "--data", data, *out).refused("compressed or trimmed already")


@pytest.mark.parametrize(
    "command", ["run MODEL", "train --base MODEL", "compress MODEL", "convert MODEL"]
)
@pytest.mark.parametrize("flag", ["--descriptions", "--titles"])
def test_missing_texts_are_refused_before_a_model_is_fetched(
    cli, dataset, tmp_path, monkeypatch, command, flag
):
    monkeypatch.setattr("edge_rec.checkpoint.opening.locate", lambda *_, **__: exit("Fetching."))
    lacking = {"descriptions": {}} | ({"titles": {}} if flag == "--titles" else {})
    data = write_dataset(replace(dataset, **lacking), tmp_path / "data")
    arguments = [*command.replace("MODEL", "owner/model").split(), "--data", data]
    assert cli(*arguments, flag, "--out", tmp_path / "out").refused(f"has no {flag[2:]}")
    assert not (tmp_path / "out").exists()
    assert cli(*arguments, "--out", tmp_path / "out").status == "Fetching."


def test_one_line_compares_the_lists_that_a_model_writes(cli, dense, data, tmp_path):
    flags = (
        "--data",
        data,
        "--descriptions",
        "--history",
        2,
        "--search",
        "list",
        "--list-tokens",
        8,
    )
    result = cli("run", dense, *flags, "--users", 2, "--out", tmp_path / "out", "--json").json
    rows = {row["name"]: row for row in result["runs"]}
    assert {"popularity", "markov", "similar", "od-llm-0.5-q4_0"} <= rows.keys() and not result[
        "failed"
    ]
    assert rows["dense-f16"]["parse"]["empty_lists"] == 1
    line = next(iter(read_run(tmp_path / "out/runs/dense-f16").lines.values()))
    shown = ("--data", data, "--user", line["user"], "--search", "list", "--json")
    prompt = cli("prompt", tmp_path / "out/gguf/dense-f16.gguf", *shown).json
    assert len(prompt["tokens"]) == line["prompt_tokens"] and "well made" in prompt["text"]
    assert cli("run", dense, *flags, "--max-size", "1MB", "--out", tmp_path / "other").refused(
        "beam or exact"
    )


def test_buy_again_and_similar_are_baselines_where_they_suit(dataset):
    study = checked_study(StudyFile(data="any"))
    assert plan(study.with_baselines_for(dataset))[-1].row == "similar"
    dataset = replace(dataset, titles={})
    repeating = replace(dataset, sequences={u: 2 * items for u, items in dataset.sequences.items()})
    assert plan(study.with_baselines_for(repeating))[-1].row == "buy-again"
    assert plan(study.with_baselines_for(dataset)) == plan(study)
    named = checked_study(StudyFile(data="any", baselines=("markov",)))
    assert named.with_baselines_for(repeating) == named


def test_a_study_may_hold_its_own_variants(tmp_path):
    (tmp_path / "s.toml").write_text('data = "shop"\n[[variant]]\nquant = ["q8_0", "q4_0"]')
    assert [v.name for v in read_study(tmp_path / "s.toml").variants] == [
        "dense-q8_0",
        "dense-q4_0",
    ]
