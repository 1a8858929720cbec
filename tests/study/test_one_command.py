"""`run` without a study."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from edge_rec.checkpoint.opening import open_checkpoint
from edge_rec.conversion.read_back.checkpoint import read_back
from edge_rec.evaluation.runs.folder import read_run
from edge_rec.prompts.options import PromptOptions
from edge_rec.study.plan import plan
from edge_rec.study.steps import Evaluate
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
    assert "fisher-q4_0" in [row["name"] for row in outcome.json["runs"]]
    assert outcome.json["verdict"]["text"] and not outcome.json["failed"]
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
    assert {"popularity", "markov", "similar", "fisher-q4_0"} <= rows.keys() and not result[
        "failed"
    ]
    assert rows["dense-q8_0"]["parse"]["empty_lists"] == 1
    line = next(iter(read_run(tmp_path / "out/runs/dense-q8_0").lines.values()))
    shown = ("--data", data, "--user", line["user"], "--search", "list", "--json")
    prompt = cli("prompt", tmp_path / "out/gguf/dense-q8_0.gguf", *shown).json
    assert len(prompt["tokens"]) == line["prompt_tokens"] and "well made" in prompt["text"]
    assert cli("run", dense, *flags, "--max-size", "1MB", "--out", tmp_path / "other").refused(
        "beam or exact"
    )


def planned(dataset, model, **keys):
    table = {"data": "any", "model": {"checkpoint": model}, **keys}
    return plan(checked_study(StudyFile.from_table(table, "study")), dataset, Path("out"))


def test_buy_again_and_similar_are_baselines_where_they_suit(dense, dataset):
    def baselines(dataset, **keys):
        steps = planned(dataset, dense, prompt={"item_format": "semantic"}, **keys).steps
        return {step.row for step in steps if isinstance(step, Evaluate) and step.is_baseline}

    usual, untitled = baselines(dataset), replace(dataset, titles={})
    repeating = replace(dataset, sequences={u: 2 * items for u, items in dataset.sequences.items()})
    assert usual - baselines(untitled) == {"similar"}
    assert baselines(repeating) - usual == {"buy-again"}
    assert baselines(repeating, baselines=["markov"]) == {"markov"}


@pytest.mark.parametrize(
    ("keys", "trimmed"),
    [
        ({}, True),
        ({"keep_vocab": True}, False),
        ({"protocol": {"scoring": "plain"}}, False),
        ({"protocol": {"length_penalty": 1}}, False),
        ({"protocol": {"search": "held-list"}}, False),
        ({"prompt": {"item_format": "semantic"}}, False),
    ],
)
def test_the_usual_files_are_trimmed_where_that_changes_no_list(dense, dataset, keys, trimmed):
    variants = planned(dataset, dense, **{"prompt": {"item_format": "title"}} | keys).variants
    assert [variant.conversion.trim_vocab for variant in variants] == [trimmed] * 5
    assert [v.name for v in variants if v.conversion.rounding == "gptq"] == [
        "dense-q4_0",
        "fisher-q4_0",
    ]


def test_a_dry_run_builds_nothing_and_has_the_baselines_before_the_long_steps(
    cli, dense, data, tmp_path
):
    result = cli("run", dense, "--data", data, "--out", tmp_path / "o", "--dry-run", "--json").json
    names = [step["name"] for step in result["steps"]]
    assert names[:3] == ["convert dense-q8_0", "evaluate dense-q8_0", "evaluate popularity"]
    assert names.index("check the baselines") + 1 == names.index("convert dense-q4_0")
    assert sum(name.startswith("compress") for name in names) == 2
    assert result["seconds"] == pytest.approx(sum(step["seconds"] for step in result["steps"]))
    assert "train dense" in cli("run", data, "--out", tmp_path / "o", "--dry-run").out
    assert not (tmp_path / "o").exists()


def test_a_weak_model_is_reported_first_and_keep_vocab_lets_update_add_titles(
    cli, dense, data, tmp_path, monkeypatch
):
    monkeypatch.setattr("edge_rec.study.variants._USUAL", ((None, "q8_0"), (None, "q4_0")))
    run = ("run", dense, "--data", data, "--item-format", "title", "--users", 8, "--out", tmp_path)
    (items := tmp_path / "new.csv").write_text("id,title\nnew,Quartz xylophone")
    update = ("update", tmp_path / "gguf/dense-q4_0.gguf", "--items", items)

    def lists():
        return [line["items"] for line in read_run(tmp_path / "runs/dense-q8_0").lines.values()]

    said = cli(*run).err
    assert re.search("dense-q8_0 (does not beat|is worse than)", said.partition("dense-q4_0")[0])
    assert cli(*update, "--out", tmp_path / "next.gguf").refused("--keep-vocab")
    trimmed = lists()
    assert cli(*run, "--keep-vocab").status == 0
    assert lists() == trimmed
    assert cli(*update, "--out", tmp_path / "next.gguf", "--json").json["added"] == 1


def test_a_study_may_hold_its_own_variants(tmp_path):
    (tmp_path / "s.toml").write_text('data = "shop"\n[[variant]]\nquant = ["q8_0", "q4_0"]')
    assert [v.name for v in read_study(tmp_path / "s.toml").own_variants] == [
        "dense-q8_0",
        "dense-q4_0",
    ]
