"""Baselines beside a model with a repeat term."""

import json
import math
from collections import Counter
from functools import partial

import pytest

from edge_rec.data.dataset import Dataset
from edge_rec.evaluation.baselines.beside_model import NoNetworkRanker, favours_unseen
from edge_rec.evaluation.baselines.counts import CountRanker, baseline_counts
from edge_rec.evaluation.rankers import Question
from edge_rec.evaluation.runs.folder import read_run
from edge_rec.scoring.fit import REPEAT_FEATURES, RepeatFit
from tests.support.oracles import prompter_of


@pytest.mark.parametrize(("repeating", "drops"), [(0, True), (1, True), (15, False)])
def test_validation_decides_whether_seen_items_are_dropped(repeating, drops):
    """Everyone has taken a and b. The validation target is a again, or else c."""
    sequences = {str(n): tuple("abaz" if n < repeating else "abcz") for n in range(20)}
    dataset = Dataset("d", sequences | {"more": tuple("cyz")})
    make = partial(CountRanker, *baseline_counts(dataset, markov=False), 10, again=False)
    assert favours_unseen(make, dataset) == drops


def test_no_network_ranks_by_the_counts_and_the_term(codes_gguf):
    catalog = prompter_of(codes_gguf).catalog
    fit = RepeatFit([-0.7, 1.5] + [0.0] * (REPEAT_FEATURES - 2))  # −0.7 + 1.5 · log(times taken)
    history = [catalog.ids[n] for n in (3, 9, 3, 3, 20, 9, 1)]
    terms = {item: -0.7 + 1.5 * math.log(times) for item, times in Counter(history).items()}
    counts = dict(zip(catalog.ids, catalog.popularity.tolist(), strict=True))
    expected = sorted(counts, key=lambda item: -math.log(counts[item]) - terms.get(item, 0))
    ranker = NoNetworkRanker(catalog, fit, len(expected))
    assert ranker.rank([Question([*history, "unknown"])], False) == [expected]
    assert ranker.rank([Question(history)], True) == [[i for i in expected if i not in terms]]


def test_no_network_needs_a_file(cli, data, tmp_path):
    assert cli("eval", "no-network", "--data", data, "--out", tmp_path).refused("--model FILE")


@pytest.mark.usefixtures("quick")
def test_a_study_is_fair_to_its_baselines(cli, trained_on_codes, dataset, data, tmp_path):
    (tmp_path / "s.toml").write_text(
        f'data = "{data}"\nalso_on_llama = []\nrounds = 0\nbaselines = ["popularity"]\n'
        f'[model]\ncheckpoint = "{trained_on_codes}"\n[protocol]\nusers = 20\n[[variant]]'
    )
    out, plain = tmp_path / "o", tmp_path / "plain"
    shown = cli("run", tmp_path / "s.toml", "--out", out).out
    rows = json.loads((out / "comparison.json").read_text())["runs"]
    assert [row["name"] for row in rows[1:]] == ["popularity", "no-network"]
    assert "popularity°" in shown and "same chance" not in shown
    for user, line in read_run(out / "runs/popularity").lines.items():
        assert not set(line["items"]) & set(dataset.sequences[user][:-1])
    cli("eval", "popularity", "--data", data, "--out", plain)
    assert "same chance" in " ".join(cli("compare", out / "runs/dense-f16", plain).out.split())
