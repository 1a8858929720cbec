import json
import os
import random
from pathlib import Path

import pytest

from edge_rec.data.dataset import Dataset
from edge_rec.data.sources import load_dataset

AWKWARD = [
    "Café déjà vu 😊",
    "{history}",
    "[bold]Loud[/bold] Speaker",
    "Stop </s> Sign <s>",
    "Halo",
    "Halo 2",
    "Halo 2 Deluxe Edition With A Very Long Name That Goes On And On And On And On And On",
    "Twin",
    "Twin",
]


def tiny_dataset(items=30, users=80):
    """Items 7 and 8 share a title, and 10 and 11 a code. A user mostly buys the next item up."""
    colours, things = ["Red", "Blue", "Green"], ["Kettle", "Lamp", "Chair", "Rug", "Clock"]
    plain = [f"{colours[n % 3]} {things[n % 5]} {n}" for n in range(items)]
    titles = {str(n): title for n, title in enumerate((AWKWARD + plain)[:items])}
    places = {str(n): 10 if n == 11 else n for n in range(items)}
    codes = {i: (f"<a_{n // 9}>", f"<b_{n // 3 % 3}>", f"<c_{n % 3}>") for i, n in places.items()}
    rng = random.Random(1)
    sequences = {}
    for user in range(users):
        bought = [rng.randrange(items)]
        for _ in range(rng.randint(4, 8)):
            bought.append((bought[-1] + rng.choice([1, 1, 1, 2])) % items)
        sequences[f"u{user}"] = tuple(map(str, bought))
    descriptions = {item: f"Article {item} is well made. " * 12 for item in titles if item != "4"}
    return Dataset("Tiny", sequences, titles, descriptions, codes)


def write_dataset(dataset, folder):
    folder.mkdir(parents=True, exist_ok=True)
    records = {
        item: {"title": title, "description": dataset.descriptions.get(item, "")}
        for item, title in dataset.titles.items()
    }
    for kind, content in (
        ("inter", dataset.sequences),
        ("item", records),
        ("index", dataset.codes),
    ):
        if content:
            (folder / f"{dataset.name}.{kind}.json").write_text(json.dumps(content))
    return folder


def real_dataset(name):
    real_file(name.capitalize())
    return load_dataset(name)


def real_file(name):
    path = Path(os.environ.get("EDGE_REC_DATA", "")) / name
    if not os.environ.get("EDGE_REC_DATA") or not path.exists():
        pytest.skip(f"needs {name} under EDGE_REC_DATA")
    return path


def without_items(dataset, hidden):
    """As an export from before those items came."""

    def kept(by_item):
        return {item: value for item, value in by_item.items() if item not in hidden}

    sequences = {
        u: tuple(i for i in items if i not in hidden) for u, items in dataset.sequences.items()
    }
    return Dataset(
        dataset.name,
        sequences,
        kept(dataset.titles),
        kept(dataset.descriptions),
        kept(dataset.codes),
    )
