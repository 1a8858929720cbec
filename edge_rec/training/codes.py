"""`index`: semantic codes for a catalogue, by residual k-means."""

import math
import warnings
from collections import Counter

import numpy as np
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning

from edge_rec.core import progress
from edge_rec.core.errors import UserError
from edge_rec.data.dataset import Dataset
from edge_rec.training.embeddings import Vectors, cooccurrence_vectors, text_vectors
from edge_rec.training.options import COOCCURRENCE, DEFAULT_EMBEDDER

_LEVELS = "abc"
_MOST_CLUSTERS = 256


def embedder_for(dataset: Dataset) -> str:
    """Return the default text encoder, or co-occurrence if most items have no text."""
    texts = (dataset.titles.get(item) or dataset.descriptions.get(item) for item in dataset.items)
    return DEFAULT_EMBEDDER if 2 * sum(map(bool, texts)) > len(dataset.items) else COOCCURRENCE


def make_codes(dataset: Dataset, embedder: str, seed: int) -> dict[str, tuple[str, ...]]:
    if embedder == COOCCURRENCE:
        vectors = cooccurrence_vectors(dataset, seed)
    else:
        parts = ((dataset.titles.get(i), dataset.descriptions.get(i)) for i in dataset.items)
        texts = [". ".join(filter(None, part)) for part in parts]
        if not any(texts):
            raise UserError(f"{dataset.label} has no texts. Use --embedder {COOCCURRENCE}.")
        vectors = text_vectors(texts, embedder)
    return codes_of(dataset, vectors, seed)


def codes_of(dataset: Dataset, vectors: Vectors, seed: int) -> dict[str, tuple[str, ...]]:
    """Return four tokens for each item's vector, and no two items with the same four."""
    codes, taken = {}, Counter[tuple[int, ...]]()
    for item, clusters in zip(dataset.items, residual_clusters(vectors, seed), strict=True):
        tokens = [f"<{level}_{cluster}>" for level, cluster in zip(_LEVELS, clusters, strict=True)]
        codes[item] = (*tokens, f"<d_{taken[clusters]}>")
        taken[clusters] += 1
    return codes


def residual_clusters(vectors: Vectors, seed: int) -> list[tuple[int, ...]]:
    """Return each vector's cluster at each level. A level clusters the last one's residuals."""
    count = min(_MOST_CLUSTERS, 2 * math.isqrt(len(vectors)), len(vectors))
    levels, residuals = [], vectors.copy()
    with (
        progress.task("Clustering", len(_LEVELS), "levels") as update,
        warnings.catch_warnings(action="ignore", category=ConvergenceWarning),  # Of equal vectors.
    ):
        for done in range(1, len(_LEVELS) + 1):
            means = KMeans(count, n_init=1, max_iter=50, random_state=seed).fit(residuals)
            residuals -= means.cluster_centers_[means.labels_]
            levels.append(means.labels_)
            update(done, "")
    return [tuple(clusters) for clusters in np.transpose(levels).tolist()]
