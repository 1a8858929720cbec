"""The length penalty and the prior weight, against every title scored by transformers."""

import numpy as np
import pytest
import torch

from edge_rec import Recommender
from edge_rec.evaluation.runs.folder import read_run
from edge_rec.runtime.search.searcher import Request
from tests.support.oracles import (
    ENGINES,
    load_with_transformers,
    log_share,
    prompter_of,
    serve,
    torch_log_probs,
)

HISTORIES = [[3, 14], [20, 1, 5]]


@pytest.fixture(scope="module")
def scores_of(dense, titles_gguf):
    model, prompter = load_with_transformers(dense), prompter_of(titles_gguf)

    def log_p(prompt, path):
        return torch_log_probs(model, prompt + path)[
            np.arange(len(path)) + len(prompt) - 1, path
        ].sum()

    def scores(history, length_penalty=0, prior_weight=0):
        prompt, paths = prompter.prompt(history).tokens, prompter.catalog.paths
        return {
            item: (
                log_p(prompt, paths[n]) - prior_weight * log_p(prompter.pieces.opening, paths[n])
            )
            / len(paths[n]) ** length_penalty
            + log_share(prompter.catalog, n)
            for n, item in enumerate(prompter.catalog.ids)
        }

    return scores


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("settings", "search"),
    [
        ({"length_penalty": 1.0}, {"beams": 2, "exact_tokens": 5000}),
        ({"prior_weight": 1.0}, {"beams": 30}),
        ({"length_penalty": 0.5, "prior_weight": 0.7}, {"beams": 30}),
    ],
)
def test_the_lists_are_the_top_of_all_titles(titles_gguf, scores_of, engine, settings, search):
    with serve(titles_gguf, engine, batch=2, **settings, **search) as searcher:
        rankings = searcher.search([Request(history) for history in HISTORIES], 10)
    for history, ranking in zip(HISTORIES, rankings, strict=True):
        scores = scores_of(history, **settings)
        best = sorted(scores.values(), reverse=True)[:10]
        assert [item.score for item in ranking.items] == pytest.approx(best, abs=2e-3)
        assert [scores[item.id] for item in ranking.items] == pytest.approx(best, abs=2e-3)
        assert ranking.found.proven


def test_the_length_penalty_is_that_of_transformers(dense, titles_gguf):
    prompter = prompter_of(titles_gguf)
    prompt, paths = prompter.prompt([3]).tokens, [prompter.catalog.paths[n] for n in range(30)]

    def allowed(_, sequence):
        so_far = sequence[len(prompt) :].tolist()
        return sorted({p[len(so_far)] for p in paths if p[: len(so_far)] == so_far != p}) or [0]

    searched = load_with_transformers(dense).generate(
        torch.tensor([prompt]),
        max_new_tokens=prompter.longest_path,
        num_beams=30,
        length_penalty=1.3,
        early_stopping="never",
        eos_token_id=paths[0][-1],
        prefix_allowed_tokens_fn=allowed,
        output_scores=True,
        return_dict_in_generate=True,
    )
    with Recommender(titles_gguf, beams=30, length_penalty=1.3) as loaded:
        assert loaded.recommend([3])[0].score == pytest.approx(
            searched.sequences_scores[0].item(), abs=1e-3
        )


def test_eval_records_them_and_recommend_repeats_its_lists(
    cli, titles_gguf, data, dataset, scores_of, tmp_path
):
    flags = ("--length-penalty", 0.5, "--prior-weight", 0.5, "--beams", 4)
    command = ("eval", titles_gguf, "--data", data, "--users", 1, *flags, "--out", tmp_path / "run")
    assert cli(*command, "--json").json["protocol"]["prior_weight"] == 0.5
    [(user, line)] = read_run(tmp_path / "run").lines.items()
    history = dataset.sequences[user][:-1]
    assert line["target_score"] == pytest.approx(
        scores_of(list(map(int, history)))[line["target"]], abs=2e-3
    )
    found = cli("recommend", titles_gguf, *history, *flags, "--json").json["items"]
    assert [item["id"] for item in found] == line["items"] and not line["proven"]
    assert cli(*command, "--search", "exact").refused("--prior-weight", "--search exact")
