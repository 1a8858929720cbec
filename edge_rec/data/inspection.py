"""`inspect`: a dataset's size, and the things in it that make results mislead."""

from collections import Counter
from collections.abc import Iterable
from statistics import fmean, median
from typing import Any

from edge_rec.data.dataset import Dataset
from edge_rec.data.split import SHORTEST, training_counts


def _sharing(values: Iterable[object]) -> int:
    return sum(count for count in Counter(filter(None, values)).values() if count > 1)


def inspect(dataset: Dataset) -> dict[str, Any]:
    lengths = sorted(map(len, dataset.sequences.values()))
    tested = [items for items in dataset.sequences.values() if len(items) >= SHORTEST]
    counts = training_counts(dataset)
    return {
        "name": dataset.name,
        "synthetic": dataset.synthetic,
        "users": len(lengths),
        "items": len(dataset.items),
        "interactions": sum(lengths),
        "lengths": {
            "min": lengths[0],
            "median": median(lengths),
            "mean": fmean(lengths),
            "p95": lengths[int(0.95 * (len(lengths) - 1))],
            "max": lengths[-1],
        },
        "targets": len(tested),
        "targets_tied_in_time": dataset.tied_targets,
        "targets_in_history": sum(items[-1] in items[:-1] for items in tested),
        "targets_not_in_training": sum(not counts[items[-1]] for items in tested),
        "items_without_title": sum(not dataset.titles.get(item) for item in dataset.items),
        "items_sharing_title": _sharing(dataset.titles.values()) if dataset.titles else None,
        "items_sharing_code": _sharing(dataset.codes.values()) if dataset.codes else None,
    }
