"""Every way of saving one log gives the same dataset."""

import gzip
import io
import json
import random
from datetime import UTC, datetime, timedelta, timezone

import polars
import pytest

from edge_rec.core import lines
from edge_rec.core.errors import UserError

T = 1_700_000_000
DAY = 86_400
ROWS = [
    ("007", "b", T + 2 * DAY),
    ("zoë", "010", T + 40 * DAY),
    ("007", "010", T),
    ("zoë", "a", T - 9 * DAY),
    ("007", "a", T + 2 * DAY + 1),
    ("zoë", "b", T + 20 * DAY),
]
EXPECTED = {"007": ("010", "b", "a"), "zoë": ("a", "b", "010")}


def table(header="user_id,item_id,timestamp", row="{},{},{}", time=str):
    return "\n".join([header, *(row.format(u, i, time(t)) for u, i, t in ROWS)]) + "\n"


def dated(form, zone=UTC):
    return table(row='{},{},"{}"', time=lambda t: datetime.fromtimestamp(t, zone).strftime(form))


def records(*keys, **more):
    return [dict(zip(keys, row, strict=True)) | more for row in ROWS]


def parquet():
    frame = polars.DataFrame(records("user", "item", "time"))
    frame.with_columns(polars.from_epoch("time")).write_parquet(stream := io.BytesIO())
    return stream.getvalue()


FORMS = {
    "csv": table(),
    "gzip": gzip.compress(table().encode()),
    "bom and crlf": table().replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": table().replace(",", "\t").encode("utf-16"),
    "gzipped utf-16": gzip.compress(table().encode("utf-16")),
    "semicolons": "sep=;\n" + table().replace(",", ";"),
    "header words": table(" Customer ID , Product No. ,Order Date (UTC)", "{} , {}, {}"),
    "a title": "Sales by user, item and day\nExported,2024\n\n" + table(),
    "empty rows": table().replace("\n", "\n\n,,\n"),
    "other columns": table("n,time,item,note,user,", '1,{2},{1},"a, ""b""\nc",{0},'),
    "spaces": table("user item time", "{} {} {}"),
    "recbole": table(
        "user_id:token\titem_id:token\tnote:token_seq\ttimestamp:float", '{}\t{}\t"x\t{}.0'
    ),
    "movielens dat": table("", "{}::{}::5::{}")[1:],
    "milliseconds": table(time=lambda t: t * 1000 + 7),
    "mixed units": table(time=lambda t: t * (1000 if t % 2 == 0 else 1)),
    "thousands": table(row='{},{},"{}"', time="{:,}".format),
    "day numbers": table(time=lambda t: f"{t / DAY + 25569:.8f}"),
    "iso": dated("%Y-%m-%dT%H:%M:%SZ"),
    "zones": table(
        time=lambda t: datetime.fromtimestamp(
            t, timezone(timedelta(hours=-5 * (t % 2)))
        ).isoformat()
    ),
    "day first": dated("%d.%m.%Y %H:%M:%S"),
    "month first": dated("%m/%d/%y %I:%M:%S %p"),
    "year after the clock": dated("%a %b %d %H:%M:%S +0000 %Y"),
    "a zone's name": dated("%Y-%m-%d %H:%M:%S EST", timezone(timedelta(hours=-5))),
    "a duration called time": table("user,item,timestamp,time", time=lambda t: f"{t},{-t % 97}"),
    "month names": dated("%a, %d %b %Y %H:%M:%S %z"),
    "date and time": table(
        "user,item,order_date,order_time",
        time=lambda t: f"{datetime.fromtimestamp(t, UTC):%Y/%m/%d,%H:%M:%S}",
    ),
    "amazon 2018": "\n".join(
        map(json.dumps, records("reviewerID", "asin", "unixReviewTime", reviewTime="x"))
    ),
    "amazon 2023": "\n".join(
        map(json.dumps, records("user_id", "parent_asin", "timestamp", asin="x"))
    ),
    "python literals": "\n".join(map(repr, records("reviewerID", "asin", "unixReviewTime"))),
    "json array": json.dumps(records("user", "item", "ts"), indent=1),
    "parquet": parquet(),
    "sequences": "".join(f"{user} {' '.join(items)}\n" for user, items in EXPECTED.items()),
    "lc-rec": json.dumps(EXPECTED),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_dataset(prepared, form):
    dataset, report = prepared(FORMS[form])
    assert dataset.sequences == EXPECTED
    assert set(report["dropped"]) <= {"empty"}


@pytest.mark.parametrize("seed", range(25))
def test_a_random_log_in_a_random_form_reads_as_written(prepared, seed):
    rng = random.Random(seed)
    names = ["1", "01", "a b", "x,y", 'q"r', "é;", "日本", "=1", "u|v"]
    rows = [(rng.choice(names[:5]), rng.choice(names), T + rng.randrange(6)) for _ in range(40)]
    delimiter, order = rng.choice(",;\t|"), rng.sample(range(3), 3)
    cells = [
        [str(row[n]).replace('"', '""') for n in order] for row in [("User", "Item", "Time"), *rows]
    ]
    text = rng.choice(["\n", "\r\n", "\r"]).join(delimiter.join(f'"{c}"' for c in r) for r in cells)
    raw = text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
    expected = {}
    for user, item, _ in sorted(rows, key=lambda row: row[2]):
        expected[user] = (*expected.get(user, ()), item)
    assert (
        prepared(rng.choice([raw, gzip.compress(raw)]), keep_repeats=True)[0].sequences == expected
    )


@pytest.mark.parametrize("unit", ["", "000", "000000000", ".5"])
def test_times_one_apart_are_ordered_exactly(prepared, unit):
    log = f"user,item,time\nu,c,1700000003{unit}\nu,b,1700000002{unit}\nu,a,1700000001{unit}"
    assert prepared(log)[0].sequences == {"u": ("a", "b", "c")}


def test_equal_times_keep_the_files_order_and_are_counted(prepared):
    dataset, report = prepared("user,item,time\nu,9,5\nu,3,5\nu,5,5\nv,1,1\nv,2,2\nv,3,3")
    assert dataset.sequences["u"] == ("9", "3", "5")
    assert report["targets_tied_in_time"] == dataset.tied_targets == 1


def test_without_times_the_files_order_is_used_and_that_is_said(prepared, caplog):
    dataset, report = prepared(table("user,item", "{},{}"))
    assert dataset.sequences["007"] == ("b", "010", "a")
    assert "no time column" in caplog.text and report["targets_tied_in_time"] is None
    assert prepared(table("user,item,when"))[0].sequences == EXPECTED
    with pytest.raises(UserError, match=r"'when' or 'wann'.*--time-column"):
        prepared(table("user,item,when,wann", "{0},{1},{2},{2}"))
    assert prepared(table("user,item,when"), time_column="When")[0].sequences == EXPECTED
    assert prepared(table(), time_column="none")[0].sequences == dataset.sequences


@pytest.mark.parametrize("row", ["A2IBPI20UZIR0U,{},5.0,{}", "{},A2IBPI20UZIR0U,5.0,{}"])
def test_amazons_two_orders_without_a_header_are_told_apart(prepared, row):
    items = ("B00005N7P0", "138471934X", "B000GFDAUG")
    log = "\n".join(row.format(item, T + n) for n, item in enumerate(items))
    assert prepared(log)[0].sequences == {"A2IBPI20UZIR0U": items}


def test_unknown_columns_are_asked_for(prepared):
    headerless = table("", "{1}\t{0}\t4\t{2}")[1:]
    with pytest.raises(UserError, match="--user-column and --item-column"):
        prepared(headerless)
    assert (
        prepared(headerless, user_column="2", item_column=1, time_column=4)[0].sequences == EXPECTED
    )
    with pytest.raises(UserError, match=r"'wer', 'was', 'time'.*\n.*--user-column"):
        prepared(table("wer,was,time"))
    assert (
        prepared(table("wer,was,time"), user_column="wer", item_column="2")[0].sequences == EXPECTED
    )
    with pytest.raises(UserError, match="no column 'wher' for --user-column"):
        prepared(table("wer,item,time"), user_column="wher")


def test_dates_that_could_be_either_way_are_asked_about(prepared):
    log = "user,item,date\nu,a,01/03/2024\nu,b,02/02/2024\nu,c,03/01/2024"
    with pytest.raises(UserError, match="--date-order"):
        prepared(log)
    assert prepared(log, date_order="mdy")[0].sequences["u"] == ("a", "b", "c")
    assert prepared(log, date_order="dmy")[0].sequences["u"] == ("c", "b", "a")


def test_a_two_digit_year_that_may_come_first_is_asked_about(prepared):
    log = "user,item,date\nu,b,24/01/05\nu,a,23/12/31\nu,c,24/01/06"
    with pytest.raises(UserError, match="--date-order ymd"):
        prepared(log)
    assert prepared(log, date_order="ymd")[0].sequences["u"] == ("a", "b", "c")


def test_no_row_is_dropped_silently(prepared, caplog):
    faulty = ["x", "u,a,1,extra", ",a,1", "u,NULL,1", "u,a,17000", "", f"007,b,{T + 9 * DAY}"]
    dataset, report = prepared(table() + "\n".join(faulty))
    assert dataset.sequences == EXPECTED
    assert report["faulty_lines"] == {
        "malformed": [8, 9],
        "no user or item": [10, 11],
        "unreadable time": [12],
    }
    assert (report["dropped"]["empty"], report["dropped"]["repeat"]) == (1, 1)
    assert report["rows"] == 13 == report["interactions"] + sum(report["dropped"].values())
    assert "'malformed': line 8, line 9" in caplog.text


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        ("", "is empty"),
        ("user,item,time\n", "has no rows"),
        (b"PK\3\4", "damaged or encrypted zip"),
        (b"PAR1", "damaged"),
        (gzip.compress(table().encode())[:-12], "cut short"),
        (table().replace("zoë,a", 'zoë,"a'), "line 5 opens a quotation"),
        (table(time=lambda t: "1.7E+09"), "spreadsheet has rounded"),
        (table().replace("010", "9.78031E+12"), "line 3 .*spreadsheet has rounded"),
        (dated("%d%m%Y"), "year last"),
        (table(time=lambda t: "soon"), "--time-column"),
        ('{"user": 1, "item": ' + "[" * 5000, "holds no record that can be read"),
        (gzip.compress(b"x" * (lines.MAX_LINE + 9), 1), "line 1 is over the limit"),
        (gzip.compress(b"user,item,note\n" + (b"u,i," + b"x" * 9999 + b"\n") * 4000), "unpacks to"),
    ],
    ids=lambda value: None if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_bad_log_is_refused_and_nothing_is_written(prepared, tmp_path, log, cause):
    with pytest.raises(UserError, match=cause):
        prepared(log)
    assert [path.name for path in tmp_path.iterdir()] == ["log"]


def test_a_python_line_is_parsed_and_never_run(prepared, tmp_path):
    trap = f"\n{{'reviewerID': open({str(tmp_path / 'sprung')!r}, 'w'), 'asin': 'a'}}"
    assert prepared(FORMS["python literals"] + trap)[1]["faulty_lines"] == {"malformed": [7]}
    assert not (tmp_path / "sprung").exists()


CAFE = {"title": 'Café "A"', "description": "Hot"}
ITEM_FILES = {
    "csv": (
        'Item ID;Name;Description\na;"Café ""A""";Hot\nb;"Rock &amp; Roll";\n010;;\nz;Z;\nb;B;'
    ).encode("utf-8-sig"),
    "tsv": 'id\ttitle\tdescription\nz\t"Big\t\na\tCafé "A"\tHot\nb\tRock & Roll\t\n010\t\t',
    "dat": 'a::Café "A"::Hot\nb::Rock & Roll::\n010::::',
    "amazon 2014": "{'asin': '010'}\n" * 250
    + f"{CAFE | {'asin': 'a', 'description': ['Hot', '']}}\n"
    + "{'asin': 'b', 'title': '<b>Rock</b> & Roll'}",
    "lc-rec": json.dumps({"a": CAFE, "b": {"title": "Rock & Roll"}, "010": {}}),
}


@pytest.mark.parametrize("form", ITEM_FILES)
def test_each_form_of_item_file_gives_the_same_texts(prepared, form):
    dataset, _ = prepared(table(), ITEM_FILES[form])
    assert dataset.titles == {"a": 'Café "A"', "b": "Rock & Roll", "010": ""}
    assert dataset.descriptions["a"] == "Hot"


def test_an_item_file_of_other_ids_is_refused(prepared):
    with pytest.raises(UserError, match=r"look like 'b'.*like '77'"):
        prepared(table(), "id,title\n77,Lamp")
