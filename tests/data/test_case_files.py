"""Other projects' test files as DATA."""

import json
import shutil
from pathlib import Path

import pytest

from edge_rec.core.errors import UserError
from edge_rec.data.lcrec import read_folder, write_copy
from edge_rec.data.sources import load_dataset
from edge_rec.data.split import training_part
from tests.support.datasets import real_file
from tests.support.projects import code_of, minionerec_files, openonerec_rows, write_openonerec

CASES = Path(__file__).parents[1] / "cases"


def test_minionerecs_folders_give_the_cases_the_training_part_and_the_catalogue(dataset, tmp_path):
    read = load_dataset(str(minionerec_files(dataset, tmp_path, 3)))
    assert (read.codes, read.titles) == (dataset.codes, dataset.titles)
    assert [(*case.history, case.target) for case in read.held_out.cases["test"]] == [
        *dataset.sequences.values()
    ][:3]
    assert training_part(read) == training_part(dataset)


def test_a_test_file_alone_warns_of_its_catalogue_until_it_has_an_index(dataset, tmp_path, caplog):
    alone = shutil.copy(minionerec_files(dataset, tmp_path / "all", 3), tmp_path / "cases.csv")
    info = tmp_path / "all" / "info" / "Tiny_5_2016.txt"
    assert load_dataset(str(alone), info).codes == dataset.codes
    info.write_text(
        '"' + info.read_text().strip().replace("\t", '"\t"').replace("\n", '"\r\n"') + '"'
    )
    assert load_dataset(str(alone), info).codes == dataset.codes
    assert "too high" not in caplog.text
    assert len(load_dataset(str(alone)).items) < len(dataset.items)
    assert "too high" in caplog.text


def test_a_later_cases_history_does_not_put_an_earlier_target_into_training(tmp_path):
    rows = ['u,"[2, 3, 4, 5]",6', 'u,"[1, 2, 3, 4]",5']
    (tmp_path / "t.csv").write_text("\n".join(["user_id,history_item_id,item_id", *rows]))
    read = load_dataset(str(tmp_path / "t.csv"))
    assert training_part(read) == {"u": ("1", "2", "3")}
    assert [case.target for case in read.held_out.cases["valid"]] == ["4"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [("<a_9><b_9><c_9>\tOther\t{}", "differ in the codes"), ("<a_1> Lamp {}", "line 1: expected")],
)
def test_an_info_file_that_does_not_fit_is_refused(dataset, tmp_path, line, cause):
    test_file = minionerec_files(dataset, tmp_path, 3)
    (tmp_path / "info" / "Tiny_5_2016.txt").write_text(line.format(dataset.sequences["u0"][0]))
    with pytest.raises(UserError, match=cause):
        load_dataset(str(test_file))


@pytest.mark.parametrize("as_json", [True, False])
def test_openonerecs_parquet_keeps_each_prompt_and_all_targets(dataset, tmp_path, as_json):
    rows = openonerec_rows(dataset, 5)
    read = load_dataset(str(write_openonerec(rows, tmp_path / "v_test.parquet", as_json=as_json)))
    expected = zip(rows, dataset.sequences.values(), strict=False)
    for case, ((turns, _), items) in zip(read.held_out.cases["test"], expected, strict=True):
        codes = [code_of(dataset, item) for item in items]
        assert [*case.messages] == turns
        assert ([*case.history], [*case.targets]) == (codes[:-3], [*dict.fromkeys(codes[-3:])])
    (tmp_path / "copy").mkdir()
    write_copy(read, tmp_path / "copy")
    assert read_folder(tmp_path / "copy").held_out == read.held_out


def cases_of(dataset):
    return [(*case.history, case.target) for case in dataset.held_out.cases["test"]]


def test_an_info_file_of_titles_and_ids_is_the_catalogue(tmp_path, caplog):
    folder = CASES / "title-info-file"
    alone = shutil.copy(folder / "test" / "Films.csv", tmp_path)
    for read in (
        load_dataset(str(folder / "test" / "Films.csv")),
        load_dataset(alone, folder / "info" / "Films.txt"),
    ):
        assert (len(read.items), read.titles["5"], read.codes) == (6, "Paper Comet", {})
        assert cases_of(read) == [tuple("0341"), tuple("4203"), tuple("3120")]
    assert "WARNING" not in caplog.text
    (tmp_path / "other.txt").write_text("".join(f"Mug {n}\t{n}\n" for n in range(6)))
    with pytest.raises(UserError, match="other items than its info file"):
        load_dataset(alone, tmp_path / "other.txt")


def test_prompts_of_quoted_titles_are_cases(tmp_path, caplog):
    (tmp_path / "id2name.txt").write_text("Moss Clock\t0\nUnread Book\t1\n")
    assert (
        "Unread Book"
        in load_dataset(str(CASES / "prompt-cases.json"), tmp_path / "id2name.txt").items
    )
    assert not caplog.text
    read = load_dataset(str(CASES / "prompt-cases.json"))
    assert (len(read.items), len(cases_of(read))) == (8, 3) and "too high" in caplog.text
    assert cases_of(read)[0] == ("Salt Orchard", "Glass Ferry", "Tin Meadow", "Ninth Lantern")
    assert read.titles["Iron Plum"] == "Iron Plum"


def as_prompt(*titles):
    history = ", ".join(f'"{title}"' for title in titles[:-1])
    return {"instruction": "Go on.", "input": f"Seen:{history}\n ", "output": f'"{titles[-1]}"\n'}


def as_selection(*titles):
    return {"historyList": "::".join(titles[:-1]), "itemList": ["Z"], "trueSelection": titles[-1]}


@pytest.mark.parametrize("record", [as_prompt, as_selection])
def test_cases_without_users_keep_their_targets_out_of_training(tmp_path, record):
    rows = [
        ("Matrix, The", '12" Mix, "Live" Cut', "C", "D"),
        *map(tuple, ("BCDE", "CDEF", "ABCDEG")),
    ]
    (tmp_path / "x-test.json").write_text(json.dumps([record(*row) for row in rows]))
    read = load_dataset(str(tmp_path / "x-test.json"))
    assert cases_of(read) == rows and ("Z" in read.items) == (record is as_selection)
    assert [case.user for case in read.held_out.cases["test"]] == ["0", "1", "1", "3"]
    assert not any("E" in items for items in training_part(read).values())

    for part, own in (("train", ("PQRS", "QRST")), ("val", ("RSTU",))):
        (tmp_path / f"x-{part}.json").write_text("\n".join(json.dumps(record(*r)) for r in own))
    read = load_dataset(str(tmp_path / "x-test.json"))
    assert [*training_part(read).values()] == [tuple("PQRST")]
    assert [case.target for case in read.held_out.cases["valid"]] == ["U"]


@pytest.mark.parametrize(
    ("prompt", "answer"),
    [("Seen: A, B", "C"), ('Likes: "A", "B"\nDislikes: "C"', '"D"'), ('Seen: "A", "B"', "Yes.")],
)
def test_a_prompt_without_one_list_and_a_next_title_is_refused(tmp_path, prompt, answer):
    (tmp_path / "t.json").write_text(json.dumps([{"input": prompt, "output": answer}]))
    with pytest.raises(UserError, match="record 1: expected one list of titles in 'input'"):
        load_dataset(str(tmp_path / "t.json"))


def test_the_published_test_files():
    index = real_file("Industrial/Industrial.index.json")
    read = load_dataset(str(real_file("raw/presplit/Industrial.test.csv.gz")), index)
    assert (len(read.held_out.cases["test"]), len(read.items)) == (4533, 3686)
    read = load_dataset(str(real_file("raw/presplit/Games-6k.test.inter")))
    assert len(read.held_out.cases["test"]) == 2000
