import io
import sys

import pytest

from edge_rec.cli import terminal
from tests.support.datasets import AWKWARD


def test_users_text_stays_text_in_the_terminal(cli, titles_gguf, data):
    listed = cli("recommend", titles_gguf, "5", "-k", 30).out
    assert all(title in listed for title in AWKWARD[:4])
    assert r"'[red]\x1b[2J'" in cli("recommend", titles_gguf, "[red]\x1b[2J").err
    assert terminal.plain("a\x1b]0;x\x07\u202eb").plain == r"a\x1b]0;x\x07\u202eb"


def test_recommend_gives_ids_titles_and_falling_scores(cli, factored_gguf, dataset):
    items = cli("recommend", factored_gguf, "4", "5", "-k", 28, "--exclude-seen", "--json").json[
        "items"
    ]
    assert {i["id"]: i["title"] for i in items} == {
        item: title for item, title in dataset.titles.items() if item not in ("4", "5")
    }
    assert [i["score"] for i in items] == sorted((i["score"] for i in items), reverse=True)


def test_prompt_shows_the_history_and_not_the_target(cli, titles_gguf, dataset, data):
    shown = cli("prompt", titles_gguf, "--data", data, "--user", "u2", "--json").json
    titles = [dataset.titles[item] for item in dataset.sequences["u2"]]
    assert shown["text"].splitlines()[1:] == titles[:-1]
    assert cli("prompt", titles_gguf, "--data", data, "--user", "2").refused("no user '2'", "'u0'")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("eval markov --data shop --users 0", "--users"),
        ("eval markov --data shop --engine gpu", "--engine"),
        ("eval markof --data shop", "Did you mean 'markov'"),
        ("eval markov --data nowhere/at/all", "does not exist"),
        ("eval markov --data ~nobody-at-all/games", "does not exist"),
        ("train --data shop --minutes 0", "positive"),
        ("train --data shop --template no-slot", "{history}"),
        ("train --data shop --lora 8", "--base"),
        ("convert ./nothing --data shop", "does not exist"),
        ("convert ./nothing --data shop --quant q3", "--quant"),
        ("run nothing.toml", "nothing.toml"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(cli, tmp_path, arguments, cause):
    assert cli(*arguments.split(), "--out", tmp_path / "out", "--json").refused(cause)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_rate_time_left_and_the_running_figure(monkeypatch, is_terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    now = [0.0]
    monkeypatch.setattr(terminal.time, "monotonic", lambda: now[0])
    with terminal.display("Evaluating [x]", 1000, "users") as update:
        now[0] = 20.0
        update(400, "NDCG@10 0.0712")
    assert "Evaluating [x]" in stream.getvalue()
    assert "400/1,000 users, 20/s, 00:30 left, NDCG@10 0.0712" in stream.getvalue()
    assert ("\x1b" in stream.getvalue()) == is_terminal
