import csv
import gzip
import random
from collections import Counter

import pytest

from edge_rec.core.errors import UserError
from tests.support.datasets import real_file


def by_the_rules(rows, listed, least_of_user, least_of_item, keep_repeats):
    rows = sorted(rows, key=lambda row: row[2])
    pairs = [(user, item) for user, item, _ in rows]
    pairs = [
        pair for pair in (pairs if keep_repeats else dict.fromkeys(pairs)) if pair[1] in listed
    ]
    while True:
        users, items = Counter(user for user, _ in pairs), Counter(item for _, item in pairs)
        kept = [(u, i) for u, i in pairs if users[u] >= least_of_user and items[i] >= least_of_item]
        if kept == pairs:
            return {user: tuple(i for u, i in pairs if u == user) for user in users}
        pairs = kept


@pytest.mark.parametrize("seed", range(12))
def test_filtering_equals_the_rules_written_out_plainly(prepared, seed):
    rng = random.Random(seed)
    rows = [
        (f"u{rng.randrange(40)}", f"i{int(rng.expovariate(0.06))}", rng.randrange(9))
        for _ in range(420)
    ]
    listed = {f"i{n}" for n in range(99) if rng.random() < 0.9}
    least, repeats = (rng.randint(3, 6), rng.randint(1, 5)), seed % 2 == 1
    dataset, report = prepared(
        "user,item,time\n" + "\n".join("{},{},{}".format(*row) for row in rows),
        "item,title\n" + "\n".join(f"{item},T" for item in sorted(listed)),
        min_user_count=least[0],
        min_item_count=least[1],
        keep_repeats=repeats,
    )
    assert dataset.sequences == by_the_rules(rows, listed, *least, repeats)
    assert set(dataset.titles) == dataset.occurring
    assert report["interactions"] + sum(report["dropped"].values()) == 420


def test_when_nothing_is_left_the_message_names_the_flag(prepared):
    reorders = "user,item\n" + "".join(f"u{user},milk\n" for user in range(6) for _ in range(6))
    with pytest.raises(UserError, match="--keep-repeats"):
        prepared(reorders, min_count=5)
    assert prepared(reorders, min_count=5, keep_repeats=True)[1]["targets_in_history"] == 6
    rare = "user,item\n" + "".join(f"u{n // 6},i{n}\n" for n in range(36))
    with pytest.raises(UserError, match="With --min-item-count 1, 36 would be left"):
        prepared(rare, min_count=5)


def test_prepare_and_inspect_tell_what_could_mislead(cli, tmp_path):
    rows = ["u,a,1", "u,b,2", "u,c,3", "u,a,3", "v,a,1", "v,b,2", "v,d,3", "w,a,1"]
    (tmp_path / "log.csv").write_text("\n".join(["user,item,time", *rows]))
    (tmp_path / "items.csv").write_text("item,title\na,Twin\nb,Twin\nc,[red]\nd,")
    flags = ("--items", tmp_path / "items.csv", "--min-count", 1, "--keep-repeats")
    made = cli("prepare", tmp_path / "log.csv", *flags, "--out", tmp_path / "d", "--json").json
    found = cli("inspect", tmp_path / "d", "--json").json
    assert found.items() <= made.items()
    assert [found[key] for key in ("users", "items", "interactions", "targets")] == [3, 4, 8, 2]
    assert found["lengths"] == {"min": 1, "median": 3, "mean": 8 / 3, "p95": 3, "max": 4}
    assert [found[f"targets_{k}"] for k in ("tied_in_time", "in_history", "not_in_training")] == [
        1,
        1,
        1,
    ]
    assert (found["items_sharing_title"], found["items_without_title"]) == (2, 1)
    shown = cli("prepare", tmp_path / "log.csv", *flags, "--out", tmp_path / "d").out
    assert "Read 8 rows" in shown and "50.0% test targets tie in time" in shown


@pytest.mark.parametrize(
    ("log", "items", "counts"),
    [
        ("amazon2018/Gift_Cards_5.json.gz", "meta_Gift_Cards.json.gz", (453, 147, 2941)),
        ("amazon2023/All_Beauty.csv.gz", "All_Beauty.titles.csv", (253, 356, 2535)),
        ("recbole/ml-100k/ml-100k.inter", "ml-100k.item", (943, 1349, 99287)),
        ("movielens/ml-latest-small/ratings.csv", "movies.csv", (610, 3650, 90274)),
    ],
)
def test_real_logs_give_their_known_counts(prepared, log, items, counts):
    path = real_file(f"raw/{log}")
    dataset, report = prepared(path, path.with_name(items), min_count=5)
    assert (report["users"], report["items"], report["interactions"]) == counts
    assert report["items_without_title"] <= 2 and not report["faulty_lines"]
    if "Gift_Cards" in log:
        assert round(report["targets_tied_in_time"] / report["targets"], 2) == 0.64
    if "All_Beauty" in log:
        with gzip.open(path.with_name("All_Beauty.test.csv.gz"), "rt") as published:
            targets = {row["user_id"]: row["parent_asin"] for row in csv.DictReader(published)}
        assert {user: items[-1] for user, items in dataset.sequences.items()} == targets


def test_the_magazines_leave_nothing_and_have_html_for_titles(prepared):
    log = real_file("raw/amazon2018/Magazine_Subscriptions.csv")
    items = log.with_name("meta_Magazine_Subscriptions.json.gz")
    with pytest.raises(UserError, match=r"Nothing is left(.|\n)*--min"):
        prepared(log, items, min_count=5)
    first = log.read_text().split(",")[1]
    ids = ("B00005N7NQ", "B00005N7OC", "B00005N7P0", "B00005N7OD")
    dataset, report = prepared("".join(f"{item},{first},5.0,9\n" for item in ids), items)
    assert list(dataset.sequences) == [first] and report["item_file_dropped"]["repeated id"] > 0
    assert not any("<" in title for title in dataset.titles.values())


def test_amazon_2023_takes_the_parent_item_and_its_title(prepared):
    log = real_file("raw/amazon2023/Gift_Cards.head10.jsonl")
    dataset, report = prepared(log, log.with_name("meta_Gift_Cards.jsonl.gz"))
    assert (report["columns"]["item"], report["rows"]) == ("parent_asin", 10)
    assert all(dataset.titles.values())


def test_amazon_2014_has_python_literals_and_here_no_titles(prepared, caplog):
    items = real_file("raw/amazon2014/meta_Amazon_Instant_Video.json.gz")
    ids = ["B000GFDAUG", "B000GIOPK2", "B000GFDAUG", "B00005N7P0"]
    log = "".join(f"A2IBPI20UZIR0U,{item},5.0,9\n" for item in ids)
    _, report = prepared(log, items, keep_repeats=True)
    assert (report["interactions"], report["dropped"]) == (3, {"not in the item file": 1})
    assert "gives no item a title" in caplog.text and not report["item_file_dropped"]


def test_arts_as_a_line_for_each_user_is_arts(prepared):
    path = real_file("Arts/user_sequence.txt")
    report = prepared(path, keep_repeats=True)[1]
    assert (report["users"], report["items"], report["interactions"]) == (45141, 20956, 390832)
