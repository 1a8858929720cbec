import numpy as np
import pytest

from edge_rec.checkpoint.opening import open_checkpoint
from edge_rec.core.errors import UserError
from tests.support.datasets import tiny_dataset
from tests.support.models import CODES, random_checkpoint, to_gguf
from tests.support.oracles import (
    ENGINES,
    assert_is_top_of,
    brute_force,
    load_with_transformers,
    prompter_of,
    serve,
    torch_log_probs,
)

HISTORY = ["3", "12", "0", "7"]


@pytest.mark.parametrize("engine", ENGINES)
def test_a_beam_as_wide_as_the_catalogue_equals_brute_force(dense, gguf, engine):
    scores = brute_force(load_with_transformers(dense), prompter_of(gguf), HISTORY)
    with serve(gguf, engine, beams=30) as recommender:
        ranking = recommender.rank(HISTORY)
        assert_is_top_of(ranking.items, scores, 10)
        for item, expected in scores.items():
            [(_, score)] = recommender.places_of([item], [ranking])
            assert score == pytest.approx(expected, abs=1e-3)

        seen = [*HISTORY, *(item.id for item in ranking.items[:8])]
        rescored = brute_force(load_with_transformers(dense), prompter_of(gguf), seen)
        unseen = {item: score for item, score in rescored.items() if item not in seen}
        assert_is_top_of(recommender.rank(seen, exclude_seen=True).items, unseen, 10)


def test_a_wide_beam_over_factors_equals_brute_force(factored, factored_gguf):
    model = open_checkpoint(str(factored)).model()
    scores = brute_force(model, prompter_of(factored_gguf), HISTORY)
    with serve(factored_gguf, beams=30, k=30) as recommender:
        assert_is_top_of(recommender.rank(HISTORY).items, scores, 30)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_narrow_beam_equals_one_written_out_plainly(dense, gguf, engine):
    model, prompter = load_with_transformers(dense), prompter_of(gguf)
    prompt = prompter.prompt(prompter.catalog.numbers(HISTORY)).tokens
    paths = {tuple(prompter.catalog.paths[item]) for item in range(30)}
    live, finished = {(): 0.0}, {}
    while live:
        grown = {}
        for prefix, score in live.items():
            following = torch_log_probs(model, prompt + list(prefix))[-1]
            for path in (path for path in paths if path[: len(prefix)] == prefix):
                grown[path[: len(prefix) + 1]] = score + following[path[len(prefix)]]
        finished |= {prefix: grown.pop(prefix) for prefix in paths.intersection(grown)}
        live = dict(sorted(grown.items(), key=lambda beam: -beam[1])[:3])
    with serve(gguf, engine, beams=3, k=3) as recommender:
        found = [score for _, score in recommender.rank(HISTORY).found.paths]
    np.testing.assert_allclose(found, sorted(finished.values(), reverse=True)[:3], atol=1e-3)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("beams", [1, 20, 300])
def test_any_beam_gives_distinct_items_as_many_as_exist(dense, gguf, tmp_path, engine, beams):
    with serve(gguf, engine, beams=beams) as recommender:
        assert len({item.id for item in recommender.rank(HISTORY).items}) == 10
        all_but_two = [str(item) for item in range(28)]
        left = recommender.rank(all_but_two, exclude_seen=True).items
        assert sorted(item.id for item in left) == ["28", "29"]
        assert recommender.rank([*all_but_two, "28", "29"], exclude_seen=True).items == []
    three = to_gguf(dense, tiny_dataset(items=3), tmp_path / "three.gguf")
    with serve(three, engine, beams=beams) as recommender:
        assert sorted(item.id for item in recommender.rank(["1"]).items) == ["0", "1", "2"]


def test_more_beams_than_llama_cpp_holds_go_to_ggml_or_are_refused(tmp_path):
    large = tiny_dataset(items=900, users=10)
    path = to_gguf(random_checkpoint(tmp_path / "c", large), large, tmp_path / "m", prompt=CODES)
    with serve(path, beams=300) as recommender:
        assert (recommender.engine.name, len(recommender.rank(HISTORY).items)) == ("ggml", 10)
    with pytest.raises(UserError, match="at most 256 beams"):
        serve(path, "llama", beams=300)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_request_does_not_depend_on_the_one_before(dense, dataset, tmp_path, engine):
    with serve(to_gguf(dense, dataset, tmp_path / "m.gguf", "q4_0"), engine) as recommender:
        first = recommender.rank(HISTORY).items
        assert recommender.rank([str(item) for item in range(25)]).items != first
        assert recommender.rank(HISTORY).items == first
