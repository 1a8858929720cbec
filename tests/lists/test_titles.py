"""A title is found in each way of writing it, and is never taken for another item."""

import csv
import json
import os
import random
import re
import unicodedata
from collections import Counter
from pathlib import Path

import pytest

from edge_rec.lists.matching import Matcher

WORDS = (
    "Amber Bees Café Choir Coast Copper Ferry Glass Harbour Iron Kite Niño Salt Signal Thaw Tram"
)
SEQUELS = ("", " 2", " III", ": Part IV", ": The Return", "s")
SPELLINGS = (
    str,
    str.upper,
    str.lower,
    lambda name: name.replace(": ", " - "),
    lambda name: re.sub(r"[:,!?]", "", name),
    lambda name: name.replace("'", "’").replace(" & ", " and "),
    lambda name: re.sub(r"\bIII\b", "3", re.sub(r"\b2$", "II", name)),
    lambda name: re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", name)),
)
FORMS = (
    "1. {name} ({year})",
    "1. {name} [{year}]",
    "1) {name} ({year}) 4.5/5",
    '1. "{name}" ({year})',
    "1. **{name}** ({year}) - A Slow Drama",
    "- *{name} ({year})*: you will not regret it",
    "### 1. Title: {name} ({year}, Drama)",
    "| # | Film | Year |\n|-|-|-|\n| 1 | {name} | {year} |",
    '{{"films": [{{"movie_title": {quoted}, "year": {year}}}]}}',
)


def written(name, year, rng):
    name = rng.choice(SPELLINGS)(name)
    return rng.choice(FORMS).format(name=name, year=year, quoted=json.dumps(name))


def generated_films(rng):
    """Return (title, its names as people write them, year) for series with sequels and remakes."""
    films, pairs = [], [f"{a} {b}" for a in WORDS.split() for b in WORDS.split() if a != b]
    rng.shuffle(pairs)
    for series in pairs[:60]:
        article, year = rng.choice(["", "The", "A"]), rng.randint(1930, 2000)
        for suffix in [*rng.sample(SEQUELS, 4), ""]:
            year += rng.randint(0 if suffix else 1, 2)
            names = [f"{article} {series}{suffix}".strip()]
            title = f"{series}{suffix}, {article}" if article else names[0]
            if rng.random() < 0.3:
                names.append(f"La {(other := f'Route {chr(97 + len(films) % 26) * 3} {series}')}")
                title += f" ({other}, La)"
            films.append((f"{title} ({year})", names, year))
    return films


def movielens_films():
    if not (root := os.environ.get("EDGE_REC_DATA")):
        pytest.skip("EDGE_REC_DATA is not set")
    path = Path(root) / "raw/movielens/ml-latest-small/movies.csv"
    films = []
    for row in csv.DictReader(path.read_text(encoding="utf-8").splitlines()):
        if dated := re.fullmatch(r"(.+) \((\d{4})\)", title := row["title"].strip()):
            names = [name.removesuffix(")") for name in re.split(r" \((?:a\.k\.a\. )?", dated[1])]
            names = [re.sub(r"(.*), (The|An?|La|Les?|Il|El|Das|Der)$", r"\2 \1", n) for n in names]
            films.append((title, names, dated[2]))
    return films


def outcomes(films, asked, rng):
    """Count how the `asked` films' entries are read in a catalogue of `films`."""
    matcher, counts = Matcher({title: title for title, _, _ in films}), Counter()
    for title, names, year in asked:
        items = matcher.match(written(rng.choice(names), year, rng), 10).items
        counts["found" if items == [title] else "mistaken" if items else "missed"] += 1
    return counts


@pytest.mark.parametrize("seed", range(3))
def test_every_film_is_found_and_an_absent_one_is_no_sequel_or_remake(seed):
    films = generated_films(rng := random.Random(seed))
    assert outcomes(films, films * 2, rng) == {"found": 2 * len(films)}
    # Of two films of one series and year, the first's name may be short for the second's.
    present = {(title[:9], year) for title, _, year in films[1::2]}
    absent = [(title, names, y) for title, names, y in films[::2] if (title[:9], y) not in present]
    assert outcomes(films[1::2], absent, rng) == {"missed": len(absent)}


def test_movielens_films_are_found_by_name_and_year():
    films, rng = movielens_films(), random.Random(0)
    counts = outcomes(films, rng.sample(films, 2000), rng)
    assert counts["found"] >= 0.99 * counts.total() and not counts["mistaken"]
