"""Cutoffs, the primary metric, candidates, and cases that are not one item for each user."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from edge_rec.core.errors import UserError
from edge_rec.data.dataset import Dataset, HeldOut, numbered
from edge_rec.data.lcrec import write_copy
from edge_rec.evaluation.cases import cases_for
from edge_rec.evaluation.options import EvalProtocol
from edge_rec.evaluation.runs.folder import read_run
from tests.support.oracles import brute_force, load_with_transformers, prompter_of

BY_CHANCE = Path(__file__).parents[1] / "cases" / "logs" / "candidates-by-chance"


@pytest.fixture
def evaluated(cli, data, tmp_path):
    def run(model, name, *flags, data=data):
        assert cli("eval", model, "--data", data, "--out", tmp_path / name, *flags, "--json").json
        return read_run(tmp_path / name)

    return run


def test_cutoffs_and_the_primary_metric(cli, evaluated, codes_gguf, tmp_path):
    flags = ("--cutoffs", "1,20", "--metric", "mrr@20")
    runs = evaluated("markov", "a", *flags), evaluated(codes_gguf, "b", *flags)
    first, second = (run.summary["metrics"] for run in runs)
    asked = {f"{name}@{k}" for name in ("HR", "NDCG", "MRR") for k in (1, 20)}
    assert first.keys() == asked | {"HR@5", "HR@10", "NDCG@5", "NDCG@10"}
    assert {len(line["items"]) for run in runs for line in run.lines.values()} == {20}
    for metric, more in {"MRR@20": (), "NDCG@10": ("--metric", "NDCG@10")}.items():
        row = cli("compare", tmp_path / "a", tmp_path / "b", *more, "--json").json["runs"][1]
        assert row["delta"] == pytest.approx(second[metric] - first[metric])
    assert cli("compare", tmp_path / "a", "--metric", "HR@7").refused("has no HR@7")


@pytest.mark.parametrize("flags", [("--cutoffs", 20), ("--metric", "HR@10"), ("--candidates", 5)])
def test_compare_never_mixes_protocols(cli, evaluated, tmp_path, flags):
    evaluated("markov", "a"), evaluated("markov", "b", *flags)
    assert cli("compare", tmp_path / "a", tmp_path / "b").refused(flags[0])


@pytest.mark.parametrize(
    "flags",
    [
        ("--cutoffs", "5,x"),
        ("--cutoffs", 10**6),
        ("--metric", "AUC"),
        ("--candidates", 1),
        ("--candidates", 31),
    ],
)
def test_a_bad_protocol_is_refused(cli, data, tmp_path, flags):
    assert cli("eval", "markov", "--data", data, "--out", tmp_path / "r", *flags).refused(flags[0])


def test_sampled_candidates_are_the_same_for_every_model(
    cli, evaluated, dense, codes_gguf, data, dataset, tmp_path
):
    flags = ("--candidates", 6, "--users", 4)
    counted, served = evaluated("popularity", "a", *flags), evaluated(codes_gguf, "b", *flags)
    model, prompter = load_with_transformers(dense), prompter_of(codes_gguf)
    for user, line in served.lines.items():
        *history, target = dataset.sequences[user]
        candidates = line["candidates"]
        assert (
            candidates == counted.lines[user]["candidates"] == sorted(counted.lines[user]["items"])
        )
        assert len(candidates) == 6 and target in candidates and not {*history} & {*candidates}
        scores = brute_force(model, prompter, history)
        assert line["scores"] == pytest.approx(
            sorted(map(scores.get, candidates), reverse=True), abs=1e-3
        )
    scored = cli("score", tmp_path / "b" / "users.jsonl", "--data", data, *flags, "--json").json
    assert scored["metrics"] == served.summary["metrics"]


def test_candidates_from_a_file(evaluated, dataset, tmp_path):
    targets = {user: dataset.sequences[user][-1] for user in ("u0", "u1")}
    other = next(item for item in dataset.items if item not in targets.values())

    def hit_rate(**candidates):
        lines = (
            json.dumps({"user": user, "candidates": items}) for user, items in candidates.items()
        )
        (tmp_path / "c.jsonl").write_text("\n".join(lines))
        summary = evaluated("markov", "r", "--candidates", tmp_path / "c.jsonl").summary
        assert summary["users"] == 2 and summary["protocol"]["candidates"].startswith("sha256:")
        return summary["metrics"]["HR@5"]

    assert hit_rate(u0=[other, targets["u0"]], u1=[other]) == 0.5
    assert hit_rate(u0=[other], u1=[other]) == 1


@pytest.mark.parametrize("name", ["negatives.jsonl", "d.random"])
def test_negatives_that_hold_a_target_by_chance(evaluated, name):
    run = evaluated("markov", "r", "--candidates", BY_CHANCE / name, data=BY_CHANCE / "d")
    assert (run.summary["users"], run.summary["metrics"]["HR@10"]) == (20, 1)
    assert run.lines["u0"]["candidates"] == ["5", "6", "7", "8"]


def test_a_weak_retriever_does_not_get_the_targets_that_it_missed(tmp_path):
    sequences = {f"u{n}": (f"a{n}", f"b{n}", f"t{n}") for n in range(100)}
    dataset, path = Dataset("d", sequences), tmp_path / "candidates"

    def with_target(key, found):
        items = {f"u{n}": [f"a{n}", f"t{n}" if n < found else f"b{n}"] for n in range(100)}
        path.write_text("\n".join(json.dumps({"user": u, key: own}) for u, own in items.items()))
        cases = cases_for(dataset, EvalProtocol(candidates=str(path)))
        return sum(case.target in case.candidates for case in cases)

    assert (with_target("candidates", 2), with_target("candidates", 10)) == (100, 10)
    assert (with_target("retrieved", 2), with_target("negatives", 10)) == (2, 100)
    for line in ("u1 a2 b3", "u1,a2,b3", "(u1,t1)\ta2\tb3", '"u1"\t"a2 b3"'):
        path.write_text(line)
        (case,) = cases_for(dataset, EvalProtocol(candidates=str(path)))
        assert case.candidates == ("a2", "b3", "t1")
    path.write_text("u1\t17 18 a2")
    with pytest.raises(UserError, match="2 items that the dataset lacks"):
        cases_for(dataset, EvalProtocol(candidates=str(path)))


def test_candidates_match_ids_whose_accents_are_composed_otherwise(tmp_path):
    (path := tmp_path / "c").write_text("zoe\u0308\tcafe\u0301", encoding="utf-8")
    dataset = Dataset("d", {"zoë": ("café", "b", "c")})
    assert cases_for(dataset, EvalProtocol(candidates=str(path)))[0].candidates == ("c", "café")


def test_several_cases_a_user_with_several_and_new_targets(
    cli, evaluated, codes_gguf, dataset, tmp_path
):
    test = numbered(
        [("u0", ["1"], ["2", "new"]), ("u0", ["1", "2"], ["new"]), ("u1", ["5"], ["6"])]
    )
    listed = replace(dataset, held_out=HeldOut("2024-01-01", {"valid": test[2:], "test": test}))
    (data := tmp_path / "data").mkdir()
    write_copy(listed, data)
    run = evaluated(codes_gguf, "r", "--cutoffs", 30, "--batch", 2, data=data)
    assert run.lines.keys() == {"u0", "u0#2", "u1"} and "target_score" not in run.lines["u0#2"]
    assert (run.summary["distinct_users"], run.summary["metrics"]["HR@30"]) == (2, 2 / 3)
    lists = [{"user": line["user"], "items": line["items"]} for line in run.lines.values()]
    (tmp_path / "lists").write_text(json.dumps(lists))
    scored = cli("score", tmp_path / "lists", "--data", data, "--cutoffs", 30, "--json").json
    assert scored["metrics"] == run.summary["metrics"]
