import json
import math
from pathlib import Path

import pytest

from edge_rec.evaluate.runs import read_run


@pytest.fixture
def score(cli, data, tmp_path):
    def run(lines, *flags):
        text = lines if isinstance(lines, str) else "\n".join(map(json.dumps, lines))
        (tmp_path / "lists.jsonl").write_text(text)
        return cli("score", tmp_path / "lists.jsonl", "--data", data, "--json", *flags)

    return run


def test_a_user_without_a_line_is_a_miss(score, dataset):
    first, second = (dataset.sequences[user][-1] for user in ("u0", "u1"))
    outcome = score([{"user": "u0", "items": [int(first)]}, {"user": "u1", "items": ["?", second]}])
    assert outcome.json["users"] == 80
    assert outcome.json["metrics"]["HR@10"] == 2 / 80
    assert outcome.json["metrics"]["NDCG@10"] == pytest.approx((1 + 1 / math.log2(3)) / 80)
    assert "78 of 80 users have no line" in outcome.err
    assert "1 listed items are not in the dataset" in outcome.err


def test_an_evaluations_lines_score_as_it_did(cli, score, data, tmp_path):
    run = tmp_path / "run"
    summary = cli("eval", "markov", "--data", data, "--users", 40, "--out", run, "--json").json
    assert summary["file_bytes"] is summary["weight_bytes"] is None
    lines = (run / "users.jsonl").read_text()
    assert score(lines, "--users", 40).json["metrics"] == summary["metrics"]
    array = json.dumps([json.loads(line) for line in lines.splitlines()], indent=1)
    assert score(array, "--users", 40).json["metrics"] == summary["metrics"]
    assert score(lines, "--split", "valid").refused("another --split")
    assert cli("score", run / "users.jsonl", "--data", data, "--out", run).refused("is an input")


def test_lists_in_free_text_are_matched_and_kept(score, dataset, tmp_path):
    target = dataset.sequences["u0"][-1]
    text = f"Sure:\n1. A Unicorn\n2. **{dataset.titles[target]}**"
    lines = [{"user": "u0", "text": text}, {"user": "u1", "text": ""}]
    summary = score(lines, "--out", tmp_path / "run").json
    assert summary["metrics"]["NDCG@10"] == 1 / 80
    assert (summary["parse"]["exact"], summary["parse"]["unknown"]) == (0.5, 0.5)
    assert (summary["parse"]["short_lists"], summary["parse"]["empty_lists"]) == (1, 79 / 80)
    assert read_run(tmp_path / "run").lines["u0"]["text"] == text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no lists"),
        ('{"user": "u0", "items": []}\n{"user": "u1", "ite', "line 2 is not valid JSON"),
        ('{"user": "u0", "items": "1 2"}', "line 1: expected"),
        ('{"user": "u0", "items": []}\n\n{"user": "u0", "items": []}', "line 3: user 'u0' already"),
        ('{"user": "nobody", "items": []}', "right dataset"),
    ],
)
def test_bad_lists_are_refused(score, text, cause):
    assert score(text).refused(cause)


CASES = Path(__file__).parents[1] / "cases" / "lists"


def test_a_sequel_is_another_item(cli):
    scored = cli("score", CASES / "sequels.jsonl", "--data", CASES / "films", "--json").json
    assert scored["metrics"]["HR@10"] == 0


def test_a_list_on_one_line_of_just_the_files_users(cli, tmp_path):
    flags = ("--data", CASES / "films", "--listed-users", "--out", tmp_path / "run", "--json")
    scored = cli("score", CASES / "one-line.jsonl", *flags).json
    assert (scored["users"], scored["metrics"]["NDCG@10"]) == (1, 1)
    assert read_run(tmp_path / "run").lines["1"]["items"] == ["1", "2", "4"]


def test_the_metrics_are_also_given_on_exact_matches(cli, tmp_path):
    (tmp_path / "l").write_text(json.dumps({"user": "1", "text": "1. Quiet Orchad\n2. Salt Road"}))
    command = ("score", tmp_path / "l", "--data", CASES / "films", "--listed-users")
    scored = cli(*command, "--json").json
    assert (scored["metrics"]["HR@10"], scored["exact_match_metrics"]["HR@10"]) == (1, 0)
    assert "exact matches alone, NDCG@10 is 0.0000" in " ".join(cli(*command).out.split())
