"""Choose how strongly to recommend new items, so that the old ones lose little.

There is no log to measure on, so the model stands in for its users. It generates histories, and
its probability p(i) of an old item is taken as the chance that i is the target. Then

    expected NDCG@10 = Σ p(i) / log₂(rank(i) + 1), over the old items i in the top 10,

which falls as new items push old ones down the list. The loss is the mean of each history's
relative loss, since generated histories that make the model very sure would outweigh the rest.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import numpy as np

from edge_rec.conversion.update.options import LEAST_EXPOSURE
from edge_rec.core import progress
from edge_rec.evaluation.metrics import PRIMARY
from edge_rec.prompts.prompter import Prompter
from edge_rec.runtime.files.gguf_file import GgufFile
from edge_rec.runtime.recommender import CachedNames, Recommender

_MOST_LOSS, _LEAST_FURTHER_LOSS = 0.005, 0.0005
"""All added items together may cost the first share, and a later update may always add the second.

The aim is a real cost under 2%. Real histories lose more than generated ones, partly because they
hold new items too.
"""
_HIGHEST, _LEVELS = 0.5, 16
_FEWEST_HISTORIES, _MOST_HISTORIES, _WORK = 100, 2000, 2e10
"""The number of histories is the work, in weights times tokens, over what one search takes."""
_SAMPLED_FROM = 20
"""A history goes on with one of this many top items, or with the remaining chance a popular one."""


def choose_exposure(file: GgufFile, prompter: Prompter, write: Callable[[float], Path]) -> float:
    """Return the highest exposure, up to 0.5, that is expected to cost the trained items 0.5%.

    `write` writes the updated file at an exposure.
    """
    catalog = prompter.catalog
    if len(np.union1d(catalog.added, catalog.withdrawn)) == len(catalog.ids):
        return _HIGHEST
    samples = _sample_histories(file, prompter)

    def loss_of(path: Path) -> float:
        with Recommender(path) as recommender:
            return 1 - fmean(
                _share_kept(old, [item.id for item in recommender.recommend(history, PRIMARY.k)])
                for history, old in samples
            )

    earlier = loss_of(file.path) if len(catalog.added) else 0
    allowed = max(_MOST_LOSS, earlier + _LEAST_FURTHER_LOSS)
    least = LEAST_EXPOSURE if prompter.spec.item_format == "atomic" else 0
    # Semantic exposures scale a probability, so their steps are geometric.
    levels = (
        np.linspace(least, _HIGHEST, _LEVELS) if least else np.geomspace(0.004, _HIGHEST, _LEVELS)
    )
    exposures = [least, *levels[1:].round(3).tolist()]
    with progress.task("Choosing the exposure", 1 + math.log2(_LEVELS), "trials") as update:
        tried: list[float] = []

        def costs_too_much(exposure: float) -> bool:
            update(len(tried), f"exposure {exposure:g}")
            tried.append(exposure)
            return loss_of(write(exposure)) > allowed

        if not costs_too_much(_HIGHEST):
            return _HIGHEST
        return exposures[bisect_left(exposures, True, 1, _LEVELS - 1, key=costs_too_much) - 1]


def _share_kept(chances: dict[str, float], listed: list[str]) -> float:
    """Return a list's expected NDCG, as a share of that of the old items in their own order."""
    before, after = (
        sum(chances.get(item, 0) * PRIMARY.of(rank) for rank, item in enumerate(items, 1))
        for items in (chances, listed)
    )
    return after / before if before else 1


def _sample_histories(
    file: GgufFile, prompter: Prompter
) -> list[tuple[list[str], dict[str, float]]]:
    """Generate histories, each with the probabilities of its top trained items, in order."""
    catalog, rng = prompter.catalog, np.random.default_rng(0)
    tokens = 1 if prompter.longest_path == 1 else _SAMPLED_FROM * prompter.longest_path
    weights = sum(math.prod(tensor.shape) for tensor in file.tensors.values())
    count = np.clip(_WORK // (weights * tokens), _FEWEST_HISTORIES, _MOST_HISTORIES)
    count = min(int(count), 10 * len(catalog.ids))
    shares = catalog.popularity + 1e-9
    popular = rng.choice(len(shares), count, p=shares / shares.sum())
    added = CachedNames([catalog.ids[number] for number in catalog.added])
    samples, history, old = [], list[str](), dict[str, float]()
    with Recommender(file.path) as recommender:
        for jump in popular:
            if len(history) >= min(prompter.spec.history, 20):
                history = []
            if history and rng.random() < (total := sum(old.values())):
                history = [*history, str(rng.choice([*old], p=np.divide([*old.values()], total)))]
            else:
                history = [*history, catalog.ids[jump]]
            found = recommender.recommend(history, _SAMPLED_FROM, excluded=added)
            old = {item.id: math.exp(item.score) for item in found}
            samples.append((history, old))
    return samples
