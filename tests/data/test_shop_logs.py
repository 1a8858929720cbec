"""Logs as shops export them. The files under cases/logs/ each hold one fault."""

import io
import zipfile
from datetime import datetime
from pathlib import Path

import openpyxl
import pytest

from edge_rec.core.errors import UserError
from edge_rec.data.sources import load_dataset
from tests.support.datasets import real_file

CASES = Path(__file__).parents[1] / "cases" / "logs"
IN_ORDER = {"u": tuple("ABCDE")}


def dated(*times):
    rows = (f'u,{item},"{time}"\n' for item, time in zip("ABCDE", times, strict=False))
    first, *rest = rows
    return "".join(["user,item,date\n", *rest, first])


def zipped(files):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return packed.getvalue()


@pytest.mark.parametrize(
    ("encoding", "word"),
    [
        ("cp1250", "żółć"),
        ("cp1252", "Café"),
        ("cp1254", "Işık"),
        ("mac-roman", "Crème"),
        ("euc-jp", "急須"),
    ],
)
def test_another_encoding_is_refused_until_it_is_named(prepared, caplog, encoding, word):
    log, items = f"user,item,date\nu,a,1\nu,{word},2\nu,c,3\n", f"id,title\na,A\nc,C\n{word},{word}"
    with pytest.raises(UserError, match=r"log is not UTF-8.*--encoding"):
        prepared(log.encode(encoding))
    with pytest.raises(UserError, match=r"items is not UTF-8.*--items-encoding.*--encoding"):
        prepared(log, items.encode(encoding))
    for dataset, _ in (
        prepared(log.encode(encoding), items.encode(encoding), encoding=encoding),
        prepared(log.encode(encoding), items, encoding=encoding),
        prepared(log, items.encode(encoding), items_encoding=encoding),
    ):
        assert (dataset.sequences["u"], dataset.titles[word]) == (("a", word, "c"), word)
    assert not caplog.text


def test_exports_in_russian_and_japanese(prepared):
    dataset, _ = prepared(CASES / "log.csv", CASES / "items-cp1251.csv", encoding="windows-1251")
    assert dataset.titles["101"] == "Красный чайник0"
    dataset, report = prepared(CASES / "log-sjis-ids-merge.csv", keep_repeats=True, encoding="sjis")
    assert (len(dataset.items), report["interactions"]) == (5, 10)


@pytest.mark.parametrize("zone", ["IST", "CST", "bst", "AST"])
@pytest.mark.parametrize("form", ["2024-03-2{} 10:00:00 {}", "Tue Mar 2{} 10:00:00 {} 2024"])
def test_an_ambiguous_zone_is_refused_until_its_offset_is_given(prepared, zone, form):
    log = dated(*(form.format(day, zone) for day in (1, 2, 3)))
    with pytest.raises(UserError, match=f"several zones.*--time-zones {zone.upper()}="):
        prepared(log)
    assert prepared(log, time_zones=f"{zone}=+05:30")[1]["time_span"][0] == "2024-03-21T04:30:00"


@pytest.mark.parametrize(
    ("clocks", "first"),
    [
        (("10:00 CST", "10:00 CDT", "10:00 CDT"), "16:00"),
        (["10:00:00 +0530 IST"] * 3, "04:30"),
        (["10:00:00 GMT+0800 (CST)"] * 3, "02:00"),
    ],
)
def test_a_zone_that_the_column_explains_is_read(prepared, clocks, first):
    log = dated(*(f"2024-03-2{day} {clock}" for day, clock in enumerate(clocks)))
    assert prepared(log)[1]["time_span"][0] == f"2024-03-20T{first}:00"


@pytest.mark.parametrize(
    "name",
    [
        "dates-french-weekday-mar",
        "dates-bst",
        "dates-japanese",
        "newest-first-dates-only",
        "signup-timestamp",
    ],
)
def test_the_order_is_right(prepared, name):
    assert prepared(CASES / f"{name}.csv")[0].sequences == IN_ORDER


@pytest.mark.parametrize(
    ("name", "value", "remedy"),
    [
        ("dates-packed-ddmmyy", "011024", {"time_format": "%d%m%y"}),
        ("dates-yy-mon-dd", "24-Mar-09", {"time_format": "%y-%b-%d"}),
        ("dates-yy-mon-dd", "24-Mar-09", {"date_order": "ymd"}),
    ],
)
def test_dates_of_two_readings_are_refused_with_a_remedy_that_works(prepared, name, value, remedy):
    with pytest.raises(UserError, match=f"'{value}'.*--time-format"):
        prepared(CASES / f"{name}.csv")
    assert prepared(CASES / f"{name}.csv", **remedy)[0].sequences == IN_ORDER


@pytest.mark.parametrize(
    "times",
    [
        ("3. Dezember 2023", "5. März 2024", "1. Mai 2024"),
        ("3 de diciembre de 2023", "5 de marzo de 2024", "1 de mayo de 2024"),
        ("2024-03-05 09:00 +02:00", "2024-03-05 08:00 +00:00", "2024-03-05 04:00 -05:00"),
        ("30/12/23", "05/01/24", "01/02/24"),
        ("3/25/2024 12:10 AM", "3/25/2024 11:10 AM", "3/25/2024 1:10 PM"),
        (
            "Tue Dec 05 10:00:00 +0000 2023",
            "Tue Mar 05 10:00:00 +0000 2024",
            "Wed May 01 10:00:00 +0000 2024",
        ),
    ],
)
def test_other_languages_zones_and_clocks(prepared, times):
    assert prepared(dated(*times))[0].sequences["u"] == tuple("ABC")


def test_the_first_and_last_time_are_printed_as_understood(cli, tmp_path):
    said = cli("prepare", CASES / "dates-bst.csv", "--min-count", 1, "--out", tmp_path / "d").out
    assert "from 2024-01-25T10:15:00 to 2024-11-25T10:15:00" in said


def test_returns_are_dropped_and_counted(prepared):
    rows = [line.split(",") for line in (CASES / "returns.csv").read_text().splitlines()[1:]]
    bought = {(user, item) for _, item, quantity, _, user in rows if int(quantity) > 0}
    dataset, report = prepared(CASES / "returns.csv", keep_repeats=True)
    assert {(u, item) for u, items in dataset.sequences.items() for item in items} == bought
    returns = sum(int(row[2]) < 0 for row in rows)
    assert report["dropped"] == {"a return, with a negative quantity": returns} and returns
    assert not prepared(CASES / "returns.csv", keep_repeats=True, quantity_column="none")[1][
        "dropped"
    ]


def test_a_column_that_cannot_be_right_gives_way(prepared, caplog):
    dataset, report = prepared(CASES / "line-number-as-item.csv")
    assert (report["columns"]["item"], dataset.titles["SKU-3"]) == ("SKU", "Tin Lantern")
    assert "'Item #' is not the item" in caplog.text
    assert (
        prepared(CASES / "line-number-as-item.csv", item_column="Item #")[1]["columns"]["item"]
        == "Item #"
    )


def test_rival_columns_are_named(cli, tmp_path):
    (tmp_path / "log").write_text("user,item,sku\nu,a,x\nu,b,y\nu,c,z\n")
    said = cli("prepare", tmp_path / "log", "--min-count", 1, "--out", tmp_path / "d").out
    assert "The item could also be 'sku'. If so, pass --item-column." in said


def test_guests(prepared, caplog):
    assert "0" not in prepared(CASES / "guests-as-0.csv")[0].sequences
    assert "0" in prepared(CASES / "guests-as-0.csv", keep_ids=0)[0].sequences
    assert (
        "77"
        in prepared((CASES / "guests-as-0.csv").read_text().replace("\n0,", "\n77,"))[0].sequences
    )
    assert "81% of the rows" in caplog.text and "--drop-users '77'" in caplog.text
    dataset, report = prepared(CASES / "guests-as-0.csv", drop_users=0)
    assert "0" not in dataset.sequences and report["dropped"]["named by --drop-users"] == 600
    assert prepared(CASES / "guests-60pct-empty.csv")[1]["dropped"]["no user or item"] == 210


def test_an_id_that_looks_like_a_missing_value_is_quoted_and_can_be_kept(prepared, caplog):
    log = "user,item,time\nu,a,1\nu,NA,2\nu,b,3\nu,c,4\n"
    assert prepared(log)[0].sequences["u"] == ("a", "b", "c")
    assert "--keep-ids 'NA'" in caplog.text
    dataset, _ = prepared(log, "item,title\na,A\nNA,Sodium\nb,B\n", keep_ids="NA")
    assert dataset.titles["NA"] == "Sodium"


def test_titles_in_the_log(prepared):
    log = CASES / "title-in-description.csv"
    titles = prepared(log, log, title_column="Description")[0].titles
    assert (len(titles), titles["P3"]) == (8, "TIN LANTERN")
    assert prepared(log)[0].titles == titles


def test_the_titles_of_reviews_are_not_those_of_items(prepared):
    rows = (f"u{user},i{item},Review {user + item}\n" for user in range(3) for item in range(3))
    assert not any(prepared("user,item,title\n" + "".join(rows))[0].titles.values())


@pytest.mark.parametrize("name", ["history-column.csv", "history-column.test.inter"])
def test_a_given_split_is_refused_as_one(prepared, name):
    with pytest.raises(UserError, match="part of a given split"):
        prepared(CASES / name)


def test_several_files_are_one_log_with_one_reading_of_its_dates(cli, tmp_path):
    (tmp_path / "a").write_text("user,item,date\nu,B,01/03/2024\nu,C,02/04/2024\nu,A,05/02/2024\n")
    (tmp_path / "b").write_text("date;item;user\n25/06/2024;E;u\n03/05/2024;D;u\n")
    logs = (tmp_path / "a", tmp_path / "b")
    assert (
        cli("prepare", *logs, "--min-count", 1, "--out", tmp_path / "d", "--json").json["rows"] == 5
    )
    assert load_dataset(str(tmp_path / "d")).sequences == IN_ORDER
    assert cli("prepare", logs[0], logs[0], "--out", tmp_path / "d").refused("twice")


def test_a_workbook(prepared, tmp_path):
    workbook = openpyxl.Workbook()
    for sheet, days in ((workbook.active, (3, 1)), (workbook.create_sheet(), (2,))):
        sheet.append(["Customer ID", "StockCode", "Description", "InvoiceDate"])
        for day in days:
            sheet.append([17850, 70 + day, f"Thé {day}", datetime(2024, 1, day, 8, 30)])
    workbook.save(tmp_path / "orders.xlsx")
    dataset, _ = prepared(tmp_path / "orders.xlsx", title_column="Description")
    assert (dataset.sequences, dataset.titles["71"]) == ({"17850": ("71", "72", "73")}, "Thé 1")


@pytest.mark.parametrize(
    "files",
    [
        {
            "ml/ratings.csv": "userId,movieId,rating,timestamp\n1,7,4,30\n1,8,4,10\n1,9,4,20\n",
            "ml/movies.csv": "movieId,title,genres\n7,Heat,x\n8,Up,x\n9,Jaws,x\n",
            "ml/tags.csv": "",
        },
        {
            "ml/ratings.dat": "1::7::4::30\n1::8::4::10\n1::9::4::20\n",
            "ml/movies.dat": "7::Heat::x\n8::Up::x\n9::Jaws::x\n",
        },
        {
            "ml/u.data": "1\t7\t4\t30\n1\t8\t4\t10\n1\t9\t4\t20\n",
            "ml/u.item": "7|Heat|x\n8|Up|x\n9|Jaws|é\n".encode("latin-1"),
        },
    ],
)
def test_a_zip_as_movielens_ships_it(prepared, files):
    dataset, _ = prepared(zipped(files))
    assert [dataset.titles[item] for item in dataset.sequences["1"]] == ["Up", "Jaws", "Heat"]


def test_other_zips(prepared):
    assert prepared(zipped({"a.csv": dated(1, 2, 3)}))[0].sequences["u"] == tuple("ABC")
    with pytest.raises(UserError, match=r"holds a\.csv, b\.csv\. Unpack"):
        prepared(zipped({"a.csv": "", "b.csv": ""}))
    with pytest.raises(UserError, match="unpacks to over 200 times"):
        prepared(zipped({"a.csv": " " * 2**26}))


def order_lines(header, row, title="Pen"):
    baskets = ["a b P", "a c P", "d b P", "a e P"]
    return header + "".join(
        f"\n{user},{item},{title if item == 'P' else item * 3},2024-01-0{day} 10:30,"
        + row.format(order=f"{user}{day}")
        for user in "uv"
        for day, basket in enumerate(baskets, 1)
        for item in basket.split()
    )


@pytest.mark.parametrize(("column", "value"), [("order_id", "{order}"), ("quantity", "2")])
def test_a_shops_log_needs_no_flags(prepared, column, value):
    log = order_lines(f"user,item,title,time,{column}", value)
    dataset, report = prepared(log)
    assert dataset.sequences["u"] == tuple("abPacP")
    assert dataset.held_out.cases["test"][0].targets == tuple("aeP")
    assert report["repeat_share"] == 2 / 6
    assert prepared(log, drop_repeats=True)[0].sequences["u"] == tuple("abPc")
    assert prepared(log, hold_out="item")[0].sequences["u"] == tuple("abPcde")


@pytest.mark.parametrize(("columns", "values"), [("rating", "5"), ("rating,price", "5,9.99")])
def test_reviews_of_one_day_are_not_an_order(prepared, columns, values):
    dataset, _ = prepared(order_lines(f"user,item,title,time,{columns}", values))
    assert dataset.sequences["u"] == tuple("abPcde")


@pytest.mark.parametrize("options", [{}, {"hold_out": "item"}])
@pytest.mark.parametrize(
    "title",
    ["DOTCOM POSTAGE", "Shipping & Handling", "Delivery (Next Day)", "PayPal fee", "Manual"],
)
def test_a_charge_is_dropped_and_counted(prepared, title, options):
    dataset, report = prepared(order_lines("user,item,title,time,qty", "1", title), **options)
    assert dataset.items == tuple("abcde")
    assert [count for why, count in report["dropped"].items() if title in why] == [8]


def test_a_charge_is_dropped_from_a_bare_log_and_from_the_item_file(prepared):
    items = "item,title\nP,Postage\n" + "".join(f"{item},Mug {item}\n" for item in "abcde")
    dataset, _ = prepared(order_lines("user,item,x,time,y", "1"), items, keep_listed=True)
    assert dataset.items == tuple("abcde")


@pytest.mark.parametrize(
    ("column", "title"),
    [
        *(("qty", title) for title in ("Shipping Box", "Fitbit Charge", "Postage Stamp Tin")),
        *(("qty", title) for title in ("Toffee", "Card", "French Carriage Lantern", "Express")),
        ("rating", "Delivery"),
        ("plays", "Manual"),
    ],
)
def test_a_product_or_a_film_is_no_charge(prepared, column, title):
    assert "P" in prepared(order_lines(f"user,item,title,time,{column}", "1", title))[0].items


def test_a_charge_that_is_kept_is_named(cli, prepared, tmp_path):
    prepared(order_lines("user,item,title,time,order_id", "{order}", "POSTAGE"), keep_ids="P")
    said = " ".join(cli("inspect", tmp_path / "out").out.split())
    assert all(part in said for part in ("POSTAGE (P)", "--drop-items 'P'", "update --withdraw"))
    assert "33% of the items are repeats" in said


def test_codes_do_not_outlive_their_split(prepared, tmp_path):
    log = order_lines("user,item,title,time,order_id", "{order}")
    prepared(log, hold_out="item")
    (tmp_path / "out" / "out.index.json").write_text('{"a": ["<a_1>"]}')
    assert prepared(log, hold_out="item")[0].codes
    with pytest.raises(UserError, match="made for another split"):
        prepared(log)


def test_a_real_shop(prepared):
    dataset, report = prepared(real_file("raw/online-retail/orders.csv.gz"), min_count=5)
    assert report["time_span"] == ["2010-12-01T08:26:00", "2011-12-09T12:50:00"]
    assert report["dropped"]["a return, with a negative quantity"] == 10_624
    assert (report["held_out_by"], round(report["repeat_share"], 2)) == ("order", 0.32)
    assert {"POST", "M", "C2", "DOT", "BANK CHARGES"}.isdisjoint(dataset.items)
    assert dataset.sequences["17850"][:2] == ("85123A", "71053")
    assert dataset.titles["85123A"] == "WHITE HANGING HEART T-LIGHT HOLDER"
    assert all(dataset.titles[item] for item in dataset.items)
