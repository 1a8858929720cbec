"""The repeat term, against its formula written out on transformers' logits."""

import json
import math
import shutil
from dataclasses import asdict

import pytest

from edge_rec import Recommender, UserError, api
from edge_rec.checkpoint.opening import open_checkpoint
from edge_rec.data.split import held_out
from edge_rec.evaluation.item_scores import probabilities
from edge_rec.evaluation.runs.folder import read_run
from edge_rec.prompts.options import PromptOptions
from edge_rec.runtime.search.searcher import Request
from edge_rec.scoring.fit import RepeatFit
from edge_rec.training.recipe import Recipe
from tests.support.models import factor, to_gguf, train_model
from tests.support.oracles import (
    ENGINES,
    assert_is_top_of,
    brute_force,
    brute_force_with_term,
    load_with_transformers,
    prompter_of,
    serve,
)

FIT = RepeatFit([1, 1.5, 0.5, -3, 1, -1, -0.4, 0.7, -0.2, 0.3, 0.1, -0.1, 0.2, 0.1, -0.3], 0.6)
HISTORY = ["7", "10", "20", "20", "20", *map(str, range(12, 19))] * 2 + ["3", "12", "0", "5"] * 3
"""Items 7 and 8 share a title, and 10 and 11 a code. Neither 7 nor 10 is in the prompt."""
STORED = PromptOptions()


@pytest.fixture(scope="module", params=["atomic", "semantic", "title"])
def model(request, dataset, tmp_path_factory):
    """Return a checkpoint that has `FIT`, its GGUF file, and its true scores after `HISTORY`."""
    folder, recipe = (
        tmp_path_factory.mktemp("term") / "c",
        Recipe(width=32, feed_forward=32, heads=2, epochs=1, vocabulary=400),
    )
    train_model(dataset, folder, prompt=PromptOptions(item_format=request.param), recipe=recipe)
    stored = json.loads((file := folder / "edge_rec.json").read_text())
    stored["scoring"]["repeats"] = asdict(FIT)
    file.write_text(json.dumps(stored))
    path = to_gguf(folder, dataset, folder.with_suffix(".gguf"), prompt=STORED)
    return (
        folder,
        path,
        brute_force_with_term(load_with_transformers(folder), prompter_of(path), HISTORY),
    )


def served(path, engine="ggml", **options):
    scoring = "catalogue" if prompter_of(path).fit.has_priors else "plain"
    return serve(path, engine, scoring=scoring, **options)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    "search", [{"k": 30, "beams": 30}, {"k": 3, "beams": 1, "exact_tokens": 999}]
)
def test_the_list_is_the_top_of_the_formula(model, engine, search):
    _, path, scores = model
    with served(path, engine, **search) as searcher:
        ranking = searcher.rank(HISTORY)
        assert_is_top_of(ranking.items, scores, search["k"], 3e-3)
        assert ranking.found.proven
        for item in ("7", "8", "10", "11", "20", "29"):
            assert searcher.places_of([item], [ranking])[0][1] == pytest.approx(
                scores[item], abs=5e-3
            )


def test_it_changes_the_list_and_each_user_of_a_batch_has_their_own(model):
    folder, path, scores = model
    bare = brute_force(load_with_transformers(folder), prompter_of(path), HISTORY)
    assert max(scores, key=scores.get) == "20" != max(bare, key=bare.get)
    requests = [Request([20] * 9), Request([4, 9, 9], [9])]
    with served(path, batch=2) as searcher:
        together = [[item.id for item in found.items] for found in searcher.search(requests, 10)]
        assert together == [[i.id for i in searcher.search([r], 10)[0].items] for r in requests]
    assert "9" not in together[1]


def test_recommend_eval_and_expected_retention_apply_it_alike(
    model, dataset, data, tmp_path, quick
):
    _, path, scores = model
    api.evaluate(path, data, tmp_path / "run", users=1)
    [case], run = held_out(dataset, "test", 1), read_run(tmp_path / "run")
    with Recommender(path) as recommender:
        assert_is_top_of(recommender.recommend(HISTORY, 5).items, scores, 5, 3e-3)
        assert [i.score for i in recommender.recommend(case.history)] == pytest.approx(
            run.lines[case.id]["scores"], abs=1e-3
        )
    [found] = probabilities(tmp_path / "run", run.summary, dataset, [(HISTORY, scores)])
    assert found == pytest.approx({item: math.exp(s) for item, s in scores.items()}, rel=0.01)


def test_every_variant_keeps_it(model, dataset, data, tmp_path):
    folder, path, _ = model
    half = factor(folder, dataset, tmp_path / "half", STORED, method="svd")
    api.convert(half, data, factored := tmp_path / "half.gguf", trim_vocab=True)
    api.convert(path, data, again := tmp_path / "again.gguf", quant="q8_0")
    assert prompter_of(factored).fit.repeats == prompter_of(again).fit.repeats == FIT


@pytest.mark.parametrize(
    "damage", [[1], {"weights": [1], "model_weight": 1}, asdict(FIT) | {"model_weight": 0}]
)
def test_a_damaged_term_is_refused(trained_on_codes, tmp_path, damage):
    file = shutil.copytree(trained_on_codes, tmp_path / "c") / "edge_rec.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"scoring": {"repeats": damage}}))
    with pytest.raises(UserError, match="repeat term"):
        open_checkpoint(str(file.parent))
