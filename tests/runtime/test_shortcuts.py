"""Exact search, and all that makes a request cheaper without changing its list."""

from functools import partial

import numpy as np
import pytest

from edge_rec import Recommender
from edge_rec.prompts.items import code_tokens
from edge_rec.prompts.options import PromptOptions
from edge_rec.runtime.engines.base import Outputs
from edge_rec.runtime.search.searcher import Request
from tests.support.datasets import tiny_dataset
from tests.support.models import CODES, bpe_tokenizer, random_checkpoint, to_gguf
from tests.support.oracles import (
    ENGINES,
    assert_is_top_of,
    brute_force,
    load_with_transformers,
    prompter_of,
    serve,
)

HISTORIES = [["3", "12", "0", "7"], ["6"], ["20", "21", "4"], ["1", "2", "9", "9", "15"]]


def assert_alike(found, expected):
    assert_is_top_of(found, {item.id: item.score for item in expected}, len(expected))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("exclude_seen", [False, True])
def test_exact_search_equals_brute_force(dense, gguf, engine, exclude_seen):
    model = load_with_transformers(dense)
    with serve(gguf, engine, beams=1, k=3, exact_tokens=2000) as exact:
        for history in HISTORIES[:2]:
            scores = brute_force(model, prompter_of(gguf), history)
            allowed = {i: s for i, s in scores.items() if not exclude_seen or i not in history}
            ranking = exact.rank(history, exclude_seen=exclude_seen)
            assert ranking.found.proven
            assert_is_top_of(ranking.items, allowed, 3)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """3,000 codes under random weights: more open prefixes than llama.cpp has sequences."""
    folder, large = tmp_path_factory.mktemp("wide"), tiny_dataset(items=3000, users=10)
    checkpoint = random_checkpoint(folder / "c", large, initializer_range=0.02)
    return to_gguf(checkpoint, large, folder / "m.gguf", prompt=CODES)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_list_is_called_proven_only_if_it_is_the_true_one(wide, engine):
    with serve(wide, "ggml", beams=3000, shortcuts=False) as everything:
        truth = [item.score for item in everything.rank(["5"]).items]
    with serve(wide, engine) as beam:
        start = beam.rank(["5"])
    previous, outcomes = [item.score for item in start.items], []
    for budget in (1, 100, 3000):
        with serve(wide, engine, exact_tokens=budget) as exact:
            ranking = exact.rank(["5"])
        scores = [item.score for item in ranking.items]
        assert ranking.found.tokens <= start.found.tokens + budget
        assert (np.array(scores) > np.array(previous) - 1e-4).all()
        outcomes.append((ranking.found.proven, np.allclose(scores, truth, atol=1e-4)))
        previous = scores
    assert outcomes[0] == (False, False) and (True, False) not in outcomes
    assert outcomes[-1][0] == (engine == "ggml")


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("beams", [2, 5, 20])
def test_no_shortcut_changes_a_list(gguf, engine, beams):
    serving = partial(serve, gguf, engine, beams=beams, k=4)
    with serving(shortcuts=False) as plain, serving() as tuned:
        for history in HISTORIES:
            assert_alike(tuned.rank(history).items, plain.rank(history).items)


def calls_to(engine):
    """The number of tokens in each pass from now on."""
    extend, sizes = engine.extend, []
    engine.extend = lambda tokens, *rest: sizes.append(len(tokens)) or extend(tokens, *rest)
    return sizes


def test_the_shortcuts_save_passes_and_tokens(titles_gguf):
    with serve(titles_gguf, shortcuts=False) as plain, serve(titles_gguf) as tuned:
        before, after = calls_to(plain.engine), calls_to(tuned.engine)
        plain.rank(HISTORIES[0]), tuned.rank(HISTORIES[0])
        assert before[0] - after[0] == len(tuned.prompter.pieces.opening) > 1
        assert len(after) < len(before) / 2 and sum(after[1:]) < sum(before[1:])


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("exact_tokens", [None, 500])
def test_users_in_one_batch_get_their_own_lists(gguf, engine, exact_tokens):
    serving = partial(serve, gguf, engine, beams=5, exact_tokens=exact_tokens)
    with serving() as alone, serving(batch=4) as together:
        numbers = [alone.prompter.catalog.numbers(history) for history in HISTORIES]
        rankings = together.search([Request(seen, seen) for seen in numbers], 10)
        places = together.places_of(["6"] * 4, rankings)
        for history, ranking, (_, score) in zip(HISTORIES, rankings, places, strict=True):
            expected = alone.rank(history, exclude_seen=True)
            assert_alike(ranking.items, expected.items)
            assert score == pytest.approx(alone.places_of(["6"], [expected])[0][1], abs=1e-3)


@pytest.mark.parametrize("quant", ["q8_0", "q4_0"])
def test_a_batch_changes_no_bit_of_a_quantized_file_s_scores(dense, dataset, tmp_path, quant):
    path = to_gguf(dense, dataset, tmp_path / "m.gguf", quant)
    with serve(path, "ggml") as alone, serve(path, "ggml", batch=3) as together:
        requests = [Request(alone.prompter.catalog.numbers(history)) for history in HISTORIES]
        for some in (requests[:3], requests[2:]):
            expected = [alone.search([request], 10)[0].items for request in some]
            assert [ranking.items for ranking in together.search(some, 10)] == expected


@pytest.mark.parametrize("engine", ENGINES)
def test_one_new_item_costs_only_its_own_tokens(dense, dataset, tmp_path, engine):
    template = "They bought:\n{history}\nAnd what next?\n"
    path = to_gguf(dense, dataset, tmp_path / "m.gguf", template=template)
    prompter, history = prompter_of(path), HISTORIES[0]
    with (
        Recommender(path, engine=engine) as live,
        serve(path, engine, scoring="catalogue") as fresh,
    ):
        first = live.recommend(history).items
        sizes = calls_to(live._answerer.engine)
        assert_alike(live.recommend([*history, "5"]).items, fresh.rank([*history, "5"]).items)
        # The item's terminator is as long as the separator before it.
        assert sizes[0] <= len(prompter.catalog.paths[5]) + len(prompter.pieces.closing)
        for other in (["3", "12", "1", "7", "5", "2"], ["3"]):
            assert_alike(live.recommend(other).items, fresh.rank(other).items)
        live.recommend(["9"])
        assert live.recommend(history).items == first


def test_a_probability_too_small_for_float32_still_has_its_logarithm():
    logits = np.array([[0, -200]], np.float32)
    found = Outputs(logits, np.exp(logits)).log_probabilities(np.array([0, 0]), np.array([0, 1]))
    assert found.tolist() == [0, -200]


@pytest.mark.parametrize("engine", ENGINES)
def test_one_token_an_item_gives_the_beams_lists_without_its_search(tmp_path, engine):
    dataset = tiny_dataset(items=700)
    tokenizer = bpe_tokenizer(dataset)
    tokenizer.add_tokens(code_tokens(dataset, "atomic"))
    folder = random_checkpoint(tmp_path / "c", dataset, tokenizer=tokenizer)
    path = to_gguf(folder, dataset, tmp_path / "m.gguf", prompt=PromptOptions(item_format="atomic"))
    with (
        serve(path, engine, batch=3, shortcuts=False) as plain,
        serve(path, engine, batch=3) as quick,
    ):
        best = plain.prompter.catalog.numbers(item.id for item in plain.rank(["1"]).items)
        requests = [Request([1], best[:4]), Request([5, 9, 2]), Request([8], range(695))]
        found, wanted = (searcher.search(requests, 10) for searcher in (quick, plain))
        for ours, theirs in zip(found, wanted, strict=True):
            assert [item.id for item in ours.items] == [item.id for item in theirs.items]
        targets = [wanted[0].items[2].id, "300", "697"]
        for ours, theirs in zip(
            quick.places_of(targets, found), plain.places_of(targets, wanted), strict=True
        ):
            assert ours == (theirs[0], pytest.approx(theirs[1], abs=1e-4))
