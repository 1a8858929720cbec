"""The `similar` baseline, against its formula written out with scikit-learn's TF-IDF."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer

from edge_rec.data.split import held_out, training_counts, training_part
from edge_rec.evaluation.baselines.similar import SimilarRanker
from edge_rec.evaluation.rankers import Question
from tests.support.datasets import real_file, write_dataset


def terms(dataset, history):
    items, counts = dataset.items, training_counts(dataset)
    words = TfidfVectorizer(token_pattern=r"\w+", sublinear_tf=True)
    vectors = words.fit_transform([dataset.titles[item] for item in items]).toarray()
    found = np.zeros((2, len(items)))
    for age, own in enumerate(history[:-11:-1]):
        cosines = vectors @ vectors[items.index(own)]
        found[0] += 0.6**age * cosines**2 * np.array([counts[i] + 1 for i in items]) ** 0.3
        for sequence in training_part(dataset).values():
            for at in (at for at, item in enumerate(sequence) if item == own):
                for place, other in enumerate(sequence):
                    if 0 < abs(place - at) <= 5:
                        weight = 0.7 ** abs(place - at) * (0.5 if place < at else 1)
                        found[1, items.index(other)] += 0.6**age * weight / counts[own] ** 0.5
    return found * [0.05 if item in history else 1 for item in items]


def test_its_lists_follow_the_formula_with_the_best_weight_on_validation(dataset):
    ranker = SimilarRanker(dataset, list(dataset.items), 10)
    cases = held_out(dataset, "valid")
    every = [terms(dataset, case.history) for case in cases]

    def gain(weight):
        scores = [titles + weight * pairs for titles, pairs in every]
        ranks = [(s >= s[int(c.target)]).sum() for s, c in zip(scores, cases, strict=True)]
        return sum(1 / np.log2(1 + rank) for rank in ranks if rank <= 10)

    weight = max(2.0 ** np.arange(-3, 6), key=gain)
    for case, (titles, pairs) in zip(cases, every, strict=True):
        [listed], scores = ranker.rank([Question(case.history)], False), titles + weight * pairs
        assert scores[[*map(int, listed)]] == pytest.approx(np.sort(scores)[:-11:-1])
    assert set(*ranker.rank([Question(["3"], ["3", "20", "9"])], True)) == {"20", "9"}


def test_it_needs_titles(cli, dataset, tmp_path):
    data = write_dataset(replace(dataset, titles={}), tmp_path / "data")
    assert cli("eval", "similar", "--data", data, "--out", tmp_path / "r").refused("has none")


def test_it_is_far_above_markov_on_industrial(cli, tmp_path):
    flags = ("--data", real_file("Industrial"), "--out", tmp_path / "r", "--json")
    assert cli("eval", "similar", *flags).json["metrics"]["NDCG@10"] > 0.092
