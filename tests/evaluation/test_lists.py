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
    def run(model, search, *flags):
        flags = ("--search", search, "--users", 4, "--out", tmp_path / "run", "--json", *flags)
        flags += ("--threads", 1)
        return cli("eval", model, "--data", data, *flags).json, read_run(tmp_path / "run").lines

    return run


@pytest.mark.parametrize("engine", ENGINES)
def test_a_free_list_is_what_transformers_writes(
    lists, trained_on_titles, dataset, tmp_path, engine
):
    path = to_gguf(trained_on_titles, dataset, tmp_path / "m.gguf")
    summary, lines = lists(
        path, "list", "--engine", engine, "--list-tokens", 30, "--scoring", "catalogue"
    )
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


def test_nonsense_is_a_miss_for_every_user(lists, titles_gguf):
    summary, lines = lists(titles_gguf, "list", "--list-tokens", 20)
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
