import json
import math
from dataclasses import replace
from pathlib import Path

import pytest

from edge_rec.core.errors import UserError
from edge_rec.data.dataset import HeldOut, numbered
from edge_rec.evaluation.given_lists import score as scoring
from edge_rec.evaluation.given_lists.rank_rows import read_rank_rows
from edge_rec.evaluation.metrics import rank_of
from edge_rec.evaluation.options import EvalProtocol
from edge_rec.evaluation.runs.folder import read_run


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
    assert summary["as_written_metrics"]["NDCG@10"] == pytest.approx(1 / math.log2(3) / 80)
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


def scored_case(cli, folder, tmp_path, file="lists.jsonl", data="films"):
    flags = ("--data", CASES / folder / data, "--out", tmp_path / "run", "--json")
    return cli("score", CASES / folder / file, *flags).json, read_run(tmp_path / "run").lines


def test_moved_articles_and_second_names_are_found(cli, tmp_path):
    metrics = scored_case(cli, "moved-article", tmp_path)[0]["metrics"]
    assert (metrics["HR@10"], metrics["NDCG@10"]) == (1, pytest.approx(0.9167, abs=1e-4))


def test_every_shape_of_list_is_read(cli, tmp_path):
    lines = scored_case(cli, "list-shapes", tmp_path)[1]
    assert [line["items"] for line in lines.values()] == [["1", "2"]] * 16


def test_thoughts_are_not_the_list(cli, tmp_path):
    summary, lines = scored_case(cli, "reasoning-first", tmp_path)
    assert {user: rank_of("0", line["items"]) for user, line in lines.items()} == {
        "think-lists-history": 1,
        "closing-tag-only": 1,
        "think-rejects-target": None,
        "think-numbered-answer-bullets": 1,
        "steps-then-list": 7,
    }
    assert summary["parse"]["seen"] == 8 / 17 and "My picks" in summary["sample_answer"]


@pytest.mark.parametrize("file", ["items.jsonl", "text.jsonl", "result.json"])
def test_items_may_be_given_as_semantic_codes(cli, tmp_path, file):
    metrics = scored_case(cli, "predicted-codes", tmp_path, file, "d")[0]["metrics"]
    assert (metrics["HR@10"], metrics["NDCG@10"]) == (1, pytest.approx(0.8155, abs=1e-4))


def test_results_without_users_must_be_the_datasets_cases_in_order(cli, tmp_path):
    entries = json.loads((CASES / "predicted-codes/result.json").read_text())
    for changed, cause in ((entries[::-1], "the target"), (entries[:1], "names no users")):
        (tmp_path / "r").write_text(json.dumps(changed))
        assert cli("score", tmp_path / "r", "--data", CASES / "predicted-codes/d").refused(cause)


def test_items_may_be_titles_or_atomic_tokens(score, dataset):
    first, second = (dataset.sequences[user][-1] for user in ("u0", "u1"))
    lines = [{"user": "u0", "items": [dataset.titles[first].upper()]}]
    lines += [{"user": "u1", "text": f"<item_{second}><item_{first}>"}]
    assert score(lines, "--listed-users").json["metrics"]["NDCG@10"] == 1


@pytest.mark.parametrize(
    "given", [{"items": ["x", "<z_1>"]}, {"text": "1. Unicorn"}, {"items": []}]
)
def test_a_file_in_which_nothing_is_known_is_refused(score, given):
    assert score([{"user": "u0", **given}]).refused("names an item", "ids look like")


def test_one_list_for_a_user_with_several_cases_is_refused(dataset, tmp_path):
    cases = numbered([("u0", ["1"], ["2"]), ("u0", ["1", "2"], ["3"])])
    several = replace(dataset, held_out=HeldOut("given", {"valid": cases, "test": cases}))
    (tmp_path / "l").write_text('{"user": "u0", "items": ["2", "3"]}')
    with pytest.raises(UserError, match="--cases user"):
        scoring.score(tmp_path / "l", several, None, EvalProtocol())


def test_short_lists_of_the_whole_catalogue_cannot_rank_candidates(score, dataset):
    lines = [{"user": user, "items": ["1", "2", "3"]} for user in dataset.sequences]
    assert score(lines, "--candidates", 5).refused("no candidates", "Leave out --candidates")
    lines = [{"user": user, "items": dataset.items} for user in dataset.sequences]
    assert score(lines, "--candidates", 5).json["metrics"]["HR@5"] == 1


@pytest.mark.parametrize(
    ("folder", "file", "hit_rate", "ndcg"),
    [
        ("by-author", "lists.jsonl", 1, 1),
        ("chinese-japanese-lists", "lists.jsonl", 1, 1),
        ("number-title", "lists.jsonl", 0.8, 0.8),
        ("rank-rows", "recs.tsv", 1, 0.8155),
    ],
)
def test_lists_as_people_have_them(cli, tmp_path, folder, file, hit_rate, ndcg):
    metrics = scored_case(cli, folder, tmp_path, file, "data")[0]["metrics"]
    assert (metrics["HR@10"], metrics["NDCG@10"]) == pytest.approx((hit_rate, ndcg), abs=1e-4)


@pytest.mark.parametrize(
    ("line", "rank"),
    [
        ({"items": ["3", "Why Not...", "47"]}, None),
        ({"items": ["1", "2", "300", "3"]}, 4),
        ({"items": ['"Why Not..."', '"Why Not"\n'], "target": '"Why Not"\n'}, 2),
        ({"items": ["“why not”"], "target": "3"}, 1),
    ],
)
def test_a_files_entries_are_all_ids_or_all_titles_without_marks(dataset, tmp_path, line, rank):
    titles = {"1": "47", "2": "Why Not...", "3": "Why Not", "4": "300"}
    shop = replace(dataset, sequences={"u": ("1", "2", "3")}, titles=titles, codes={})
    (tmp_path / "l").write_text(json.dumps({"user": "u", **line}))
    metrics = scoring.score(tmp_path / "l", shop, None, EvalProtocol())["metrics"]
    assert metrics["MRR@10"] == (1 / rank if rank else 0)


@pytest.mark.parametrize(
    "text",
    [
        "u\tb\t0.2\nv\tc\t-inf\nu\ta\t1e3\n",
        "u\ta\t2\nu\tb\t1\nv\tc\t2\n",
        "u\tb\t4\nu\ta\t9\nv\tc\t2\n",
        "u a 1\nu b 2\nv c 1\n",
        "u,a\nu,b\nv,c\n",
        "u,b,0.1,\nu,a,0.2,\nv,c,0.3,\n",
        "u Q0 b 0 0.1 run\nu Q0 a 0  0.7 run\nv Q0 c 0 0.7 run\n",
        "\ufeffItem ID;User;Score\r\nb;u;0,25\r\na;u;0,5\r\n\r\nc;v;1\r\n",
        ",user_id,item_id,score,rank\n0,u,b,0.9,2\n1,u,a,0.1,1\n2,v,c,0.3,1\n",
    ],
)
def test_rows_are_ordered_by_rank_or_score(tmp_path, text):
    (tmp_path / "r").write_bytes(text.encode())
    assert read_rank_rows(tmp_path / "r") == {"u": ["a", "b"], "v": ["c"]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("u,5,7\nv,2,3\n", "ranks, scores or items"),
        ("u,a,2\nu,b,1\nu,c,3\n", "ranks, scores or items"),
        ("u,a,1,0.5\nu,b,2,0.4\n", "header"),
        ("user,item,distance\nu,a,0.5\n", "either rank or score"),
        ("u\ta\t0.5\nu\tb\tnan\n", "line 2"),
        ("u\ta\t1,250\nu\tb\t900\n", "line 1"),
        ("u\ta\t0.5\nu\ta\t0.4\n", "repeats"),
        ("u\ta\t0.5\nu\tb\t0.4\nu\tc", "line 3"),
    ],
)
def test_rows_whose_order_is_unclear_are_refused(tmp_path, text, cause):
    (tmp_path / "r").write_text(text)
    with pytest.raises(UserError, match=cause):
        read_rank_rows(tmp_path / "r")
