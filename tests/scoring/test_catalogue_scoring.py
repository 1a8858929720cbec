"""Catalogue scoring, against its formula written out on transformers' logits."""

import random
from dataclasses import replace

import numpy as np
import pytest

from edge_rec import Recommender
from edge_rec.data.dataset import Dataset
from edge_rec.data.split import held_out
from edge_rec.evaluation.runs.folder import read_run
from edge_rec.prompts.catalog import Catalog, TokenLists
from edge_rec.prompts.trie import ROOT
from edge_rec.runtime.files.gguf_file import read_gguf
from edge_rec.runtime.search import fitting
from edge_rec.runtime.search.paths import item_scores
from edge_rec.runtime.search.searcher import Request
from edge_rec.scoring.fit import ScoringFit
from edge_rec.scoring.forks import Forks
from edge_rec.scoring.scorer import CatalogueScorer
from tests.support.models import to_gguf
from tests.support.oracles import (
    ENGINES,
    assert_is_top_of,
    brute_force_by_forks,
    load_with_transformers,
    prompter_of,
    serve,
)

HISTORY = ["3", "12", "0", "7"]


@pytest.fixture(scope="module")
def scores(dense, titles_gguf):
    return brute_force_by_forks(load_with_transformers(dense), prompter_of(titles_gguf), HISTORY)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("search", [{"k": 30}, {"k": 5}, {"k": 2, "beams": 1, "exact_tokens": 999}])
def test_the_list_is_the_top_of_the_formula(titles_gguf, scores, engine, search):
    with serve(titles_gguf, engine, scoring="catalogue", **search) as searcher:
        ranking = searcher.rank(HISTORY)
        assert_is_top_of(ranking.items, scores, search["k"], 2e-3)
        assert ranking.found.proven
        for item in ("6", "7", "8", "29"):
            assert searcher.places_of([item], [ranking])[0][1] == pytest.approx(
                scores[item], abs=5e-3
            )


def test_it_is_the_default_and_its_probabilities_add_up_to_one(titles_gguf, scores):
    with Recommender(titles_gguf) as loaded:
        assert sum(np.exp(item.score) for item in loaded.recommend(HISTORY, 30)) == pytest.approx(1)
        barred = sorted(scores, key=scores.get)[-9:]
        left = {item: score for item, score in scores.items() if item not in barred}
        assert_is_top_of(loaded.recommend(HISTORY, excluded=barred).items, left, 10, 2e-3)


@pytest.mark.parametrize("engine", ENGINES)
def test_users_of_one_batch_get_their_own_lists_from_a_narrow_beam(titles_gguf, engine):
    requests = [Request([3, 4]), Request([20], range(25)), Request([5, 6, 9])]
    with serve(titles_gguf, engine, scoring="catalogue", beams=1, k=4, batch=3) as searcher:
        together = [[item.id for item in found.items] for found in searcher.search(requests, 4)]
        alone = [[item.id for item in searcher.search([r], 4)[0].items] for r in requests]
    assert together == alone and [len(set(items)) for items in alone] == [4, 4, 4]


@pytest.mark.parametrize("seed", range(20))
def test_any_catalogue_has_probabilities_that_add_up_to_one(seed):
    """Its paths may be equal, and one may begin another."""
    rng = random.Random(seed)
    paths = TokenLists.of(
        [rng.choices(range(3), k=rng.randint(1, 5)) for _ in range(rng.randint(1, 15))]
    )
    counts, names = np.array(rng.choices(range(4), k=len(paths))), [*map(str, range(len(paths)))]
    fit = ScoringFit(0.7, np.array(rng.choices(range(1, 5000), k=len(paths.tokens))))
    scoring = CatalogueScorer(Catalog(names, names, paths, counts), fit)
    trie, reached = scoring.trie, {ROOT: 0.0}
    for node in np.unique(trie.parent[1:]):
        children, count = trie.children(np.array([node]))
        steps = scoring.of_children(children, count, np.array([rng.gauss(0, 2) for _ in children]))
        reached |= dict(zip(children.tolist(), reached[node] + steps, strict=True))
    items = [
        reached[leaf] + share
        for leaf, share in zip(trie.leaf, scoring.shares.of_items, strict=True)
    ]
    assert np.exp(items).sum() == pytest.approx(1)
    for item in range(len(paths)):
        read = [t for node in scoring.trie.way_to(item)[:-1] for t in scoring.run(node)]
        assert paths[item][: len(read) + 1] == [*read, trie.token[trie.leaf[item]]]


@pytest.mark.parametrize("scoring", ["plain", "catalogue"])
def test_items_of_one_title_share_its_probability_by_their_counts(dense, tmp_path, scoring):
    titles = {str(n): "Twin" if n < 27 else f"Red Lamp {n}" for n in range(40)}
    sequences = {str(user): ("0", "0", "0", "1", "30", "31", "32") for user in range(3)}
    path = to_gguf(dense, Dataset("Junk", sequences, titles), tmp_path / "m.gguf")
    with Recommender(path, scoring=scoring, beams=40) as loaded:
        every = {item.id: item.score for item in loaded.recommend(["30"], 40)}
        assert_is_top_of(loaded.recommend(["30"], 5).items, every, 5)
    assert np.exp([every["0"] - every["1"], every["1"] - every["2"]]) == pytest.approx([3, 6])


@pytest.mark.parametrize("engine", ENGINES)
def test_an_engine_finds_the_fit_that_torch_does(
    titles_gguf, dataset, engine, monkeypatch, tmp_path
):
    monkeypatch.setenv("EDGE_REC_CACHE", str(tmp_path))
    monkeypatch.setattr(fitting, "_TREE_TOKENS", 30)
    stored = prompter_of(titles_gguf)
    serving = fitting.ServingOptions(engine=engine)
    found = fitting.fit_of_file(read_gguf(titles_gguf), stored, ScoringFit(), dataset, serving)
    assert found.scale == pytest.approx(stored.fit.scale, abs=0.011)
    np.testing.assert_allclose(found.priors, stored.fit.priors, atol=2)


@pytest.mark.parametrize("at", [0, 30, 70, 120, -30])
def test_a_damaged_file_in_the_cache_is_fitted_again(titles_gguf, monkeypatch, tmp_path, at):
    monkeypatch.setenv("EDGE_REC_CACHE", str(tmp_path))
    given = read_gguf(titles_gguf), prompter_of(titles_gguf), ScoringFit()
    first = fitting.fit_of_file(*given)
    [path] = tmp_path.glob("scoring/*")
    whole = path.read_bytes()
    path.write_bytes(whole[:at] + b"\xff" * 20 + whole[at + 20 :])
    np.testing.assert_array_equal(fitting.fit_of_file(*given).priors, first.priors)


def test_another_history_length_fits_only_the_scale_again(
    titles_gguf, dataset, monkeypatch, tmp_path
):
    monkeypatch.setenv("EDGE_REC_CACHE", str(tmp_path))
    stored, read, passes = (
        prompter_of(titles_gguf),
        fitting.engine_reader(read_gguf(titles_gguf)),
        [],
    )
    for history in (5, 2, 2):
        shorter = replace(stored, spec=replace(stored.spec, history=history))
        fitting.completed_fit(
            shorter, ScoringFit(), dataset, "model", lambda t: passes.append(len(t)) or read(t)
        )
    assert passes[1:] == [16, 16]  # The priors come first, and then 16 users for each length.


def test_the_scale_has_the_greatest_censored_likelihood(trained_on_titles, dataset, tmp_path):
    few = replace(dataset, sequences=dict([*dataset.sequences.items()][:16]))
    prompter = prompter_of(path := to_gguf(trained_on_titles, few, tmp_path / "m.gguf"))
    catalog, cases = prompter.catalog, held_out(few, "valid")
    fit = fitting.fit_of_file(read_gguf(path), prompter, ScoringFit(), few)
    repeats = sum(case.target in case.history for case in cases)
    assert fit.repeats.weights[0] == pytest.approx(np.log((repeats + 1) / 17), abs=1e-3)
    forks = Forks(catalog)
    firsts = np.array([forks.choices[n][0] for n in range(len(catalog.ids))])

    def chances(searcher, history, scale):
        scoring = CatalogueScorer(catalog, replace(fit, scale=scale)).after(history)
        prompt = searcher.prompter.prompt(history).tokens
        return np.exp(item_scores(searcher.engine, scoring, prompt, range(len(firsts))))

    likelihoods, censored = np.zeros(3), 0
    with serve(path) as searcher:
        for case in cases:
            history, target = catalog.numbers(case.history), catalog.number_of[case.target]
            likeliest = np.bincount(firsts, chances(searcher, history, 0.5)).argsort()[-3:]
            counted = [target] if firsts[target] in likeliest else ~np.isin(firsts, likeliest)
            censored += len(counted) > 1
            for n, change in enumerate((-0.05, 0, 0.05)):
                found = chances(searcher, history, fit.scale + change)
                likelihoods[n] += np.log(found[counted].sum())
    assert likelihoods.argmax() == 1 and 0 < censored < len(cases)


def test_eval_records_the_scoring_and_plain_options_select_plain(
    cli, titles_gguf, codes_gguf, data, dataset, tmp_path
):
    def scoring(file, *flags):
        command = ("eval", file, "--data", data, "--users", 1, "--out", tmp_path / str(len(flags)))
        return cli(*command, *flags, "--json").json["protocol"]["scoring"]

    assert scoring(titles_gguf) == "catalogue"
    assert scoring(titles_gguf, "--length-penalty", 1) == "plain"
    assert scoring(codes_gguf, "--scoring", "catalogue", "--beams", 30) == "catalogue"
    [(user, line)] = read_run(tmp_path / "0").lines.items()
    found = cli("recommend", titles_gguf, *dataset.sequences[user][:-1], "--json").json["items"]
    assert [item["id"] for item in found] == line["items"]
    both = ("--scoring", "catalogue", "--prior-weight", 0.5)
    assert cli("recommend", titles_gguf, "3", *both).refused("belong to plain scoring")


def test_titles_that_update_adds_are_scored_by_the_formula(cli, dense, titles_gguf, tmp_path):
    (tmp_path / "new.csv").write_text("id,title\na,Halo 3\nb,Twin Lamp\nc,Quite Another Thing\n")
    out = tmp_path / "m.gguf"
    assert not cli("update", titles_gguf, "--items", tmp_path / "new.csv", "--out", out).status
    scores = brute_force_by_forks(load_with_transformers(dense), prompter_of(out), HISTORY)
    with Recommender(out) as loaded:
        assert_is_top_of(loaded.recommend(HISTORY, 33).items, scores, 33, 5e-3)


def test_short_titles_keep_items_apart(dense, dataset, titles_gguf, tmp_path):
    whole = prompter_of(titles_gguf).catalog
    short = prompter_of(to_gguf(dense, dataset, tmp_path / "m.gguf", title_tokens=2)).catalog
    assert len({tuple(short.paths[n]) for n in range(30)}) == 29
    for n in range(30):
        assert short.paths[n][:2] == whole.paths[n][:2]
        assert len(short.paths[n]) <= 3 + len(Forks(whole).choices[n])
    assert short.paths.lengths.max() < whole.paths.lengths.max() / 3
