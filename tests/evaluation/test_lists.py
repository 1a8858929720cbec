import pytest
import torch
from transformers import AutoTokenizer

from edge_rec.evaluation.runs.folder import read_run
from tests.support.models import CHATML, bpe_tokenizer, random_checkpoint, to_gguf
from tests.support.oracles import (
    ENGINES,
    brute_force_with_term,
    load_with_transformers,
    prompter_of,
)


@pytest.fixture
def lists(cli, data, tmp_path):
    def run(model, search, *flags, out="run"):
        flags = ("--search", search, "--users", 4, "--out", tmp_path / out, "--json", *flags)
        summary = cli("eval", model, "--data", data, *flags, "--threads", 1).json
        return summary, read_run(tmp_path / out).lines

    return run


@pytest.mark.parametrize("engine", ENGINES)
def test_a_free_list_is_what_transformers_writes(
    lists, trained_on_titles, dataset, tmp_path, engine
):
    path = to_gguf(trained_on_titles, dataset, tmp_path / "m.gguf")
    flags = ("--engine", engine, "--list-tokens", 30, "--scoring", "catalogue", "--batch", 3)
    summary, lines = lists(path, "list", *flags)
    model, prompter = load_with_transformers(trained_on_titles), prompter_of(path)
    tokenizer = AutoTokenizer.from_pretrained(trained_on_titles)
    for user, line in lines.items():
        prompt = prompter.prompt(prompter.catalog.numbers(dataset.sequences[user][:-1])).tokens
        written = model.generate(torch.tensor([prompt]), max_new_tokens=30, do_sample=False)
        expected = tokenizer.decode(written[0, len(prompt) :])
        assert expected.startswith(line["text"])
        assert line["text"] == expected or line["text"].count("\n") == 10
        assert dataset.titles[line["items"][0]] == expected.splitlines()[0]
        scores = brute_force_with_term(model, prompter, dataset.sequences[user][:-1])
        assert line["target_score"] == pytest.approx(scores[line["target"]], abs=5e-3)
    assert summary["parse"]["exact"] > 0.5


def test_lists_in_a_batch_are_those_of_single_requests(lists, trained_on_titles, dataset, tmp_path):
    path = to_gguf(trained_on_titles, dataset, tmp_path / "m.gguf", quant="q8_0")
    summary, together = lists(path, "list", "--users", 11)
    _, alone = lists(path, "list", "--users", 11, "--batch", 1, out="alone")
    assert summary["identity"]["batch"] == 8 and len(together) == 11
    assert len({len(line["text"]) for line in together.values()}) > 2
    for user, line in together.items():
        assert (line["text"], line["items"]) == (alone[user]["text"], alone[user]["items"])
        assert line["text"].count("\n") == 10 and line["text"].endswith("\n")
        assert line["target_score"] == pytest.approx(alone[user]["target_score"], abs=1e-3)
        assert len(alone[user]["scores"]) == len(line["items"])
    timed = read_run(tmp_path / "run").timing["figures"]
    assert summary["single_request"] and summary["latency_ms"] == timed["latency_ms"]


def test_nonsense_is_a_miss_for_every_user(lists, titles_gguf):
    summary, lines = lists(titles_gguf, "list", "--list-tokens", 20, "--batch", 2)
    assert summary["users"] == len(lines) == 4
    assert summary["metrics"]["HR@10"] == 0
    assert summary["parse"]["empty_lists"] == summary["parse"]["unknown"] == 1


@pytest.mark.parametrize("engine", ENGINES)
def test_a_held_list_of_a_chat_model_is_numbered_and_all_valid(lists, dataset, tmp_path, engine):
    tokenizer = bpe_tokenizer(dataset)
    tokenizer.chat_template = CHATML
    folder = random_checkpoint(tmp_path / "chat", dataset, tokenizer=tokenizer)
    path = to_gguf(folder, dataset, tmp_path / "m.gguf")
    summary, lines = lists(path, "held-list", "--engine", engine, "--exclude-seen")
    assert summary["prompt"]["template"].endswith("</s>\n<s>assistant\n1. ")
    assert (summary["parse"]["exact"], summary["parse"]["short_lists"]) == (1, 0)
    for user, line in lines.items():
        assert len(set(line["items"]) - set(dataset.sequences[user][:-1])) == 10
        titles = dict.fromkeys(dataset.titles[item] for item in line["items"])
        assert line["text"].splitlines() == [f"{n}. {title}" for n, title in enumerate(titles, 1)]


def test_a_held_list_starts_as_the_free_one_where_that_is_valid(
    lists, trained_on_titles, dataset, tmp_path
):
    path = to_gguf(trained_on_titles, dataset, tmp_path / "m.gguf")
    free, held = (lists(path, search)[1] for search in ("list", "held-list"))
    assert [line["items"][:2] for line in free.values()] == [
        line["items"][:2] for line in held.values()
    ]


def test_codes_cannot_be_listed(cli, codes_gguf, data, tmp_path):
    outcome = cli("eval", codes_gguf, "--data", data, "--search", "list", "--out", tmp_path)
    assert outcome.refused("written in titles")
