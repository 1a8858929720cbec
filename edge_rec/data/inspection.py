"""Measures a dataset's size, and the things in it that can make results mislead."""

from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean, median
from typing import Any

from edge_rec.data.charges import is_charge
from edge_rec.data.dataset import Dataset
from edge_rec.data.split import MIN_ITEMS, training_counts, training_part


def repeat_share(sequences: Iterable[Sequence[object]]) -> float:
    """Return the share of all items that their user has had at any earlier time."""
    sizes = [(len(items), len(set(items))) for items in sequences]
    return sum(size - distinct for size, distinct in sizes) / max(sum(s for s, _ in sizes), 1)


def _count_sharing(values: Iterable[object]) -> int:
    return sum(count for count in Counter(filter(None, values)).values() if count > 1)


def inspect(dataset: Dataset) -> dict[str, Any]:
    lengths = sorted(map(len, dataset.sequences.values()))
    if dataset.held_out:
        tested = [(case.history, case.targets) for case in dataset.held_out.cases["test"]]
    else:
        tested = [(s[:-1], s[-1:]) for s in dataset.sequences.values() if len(s) >= MIN_ITEMS]
    targets = [target for _, own in tested for target in own]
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
        "repeat_share": repeat_share(training_part(dataset).values()),
        "not_products": {
            item: name
            for item, _ in counts.most_common()
            if is_charge(name := dataset.titles.get(item) or item)
        },
        "held_out_by": dataset.held_out.by if dataset.held_out else "item",
        "cases": len(tested),
        "targets": len(targets),
        "targets_not_in_catalogue": sum(target not in dataset.occurring for target in targets),
        "targets_tied_in_time": dataset.tied_targets,
        "targets_in_history": sum(len({*own}.intersection(past)) for past, own in tested),
        "targets_not_in_training": sum(not counts[target] for target in targets),
        "items_without_title": sum(not dataset.titles.get(item) for item in dataset.items),
        "items_sharing_title": _count_sharing(dataset.titles.values()) if dataset.titles else None,
        "items_sharing_code": _count_sharing(dataset.codes.values()) if dataset.codes else None,
    }


def remarks_on(result: dict[str, Any]) -> list[str]:
    """Say in sentences what an inspection found that its counts do not show."""
    remarks = []
    if result["held_out_by"] == "random":
        remarks.append(
            "This is a random split: training holds rows that are later than their user's test "
            "rows, so its figures do not say how well a model predicts the future."
        )
    if found := result["not_products"]:
        remarks.append(
            f"{', '.join(f'{name} ({item})' for item, name in found.items())}: such lines are "
            f"charges, not products, and can top every list. Pass --drop-items '{','.join(found)}' "
            "with the log, or name them in a file for `edge-rec update --withdraw`."
        )
    return remarks
