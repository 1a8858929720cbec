"""Which file on a device a study may replace."""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import pytest

from edge_rec.core.reading import file_digest
from edge_rec.remote.shipped import put
from edge_rec.study.folder import claimed, study_id


@pytest.fixture
def ship(tmp_path, monkeypatch):
    """Ships a text as a study's model, and returns all that the device then has."""
    monkeypatch.chdir(tmp_path)
    Path("pi/ship").mkdir(parents=True)

    def ship(folder, text):
        with claimed(out := tmp_path / folder, None):
            (model := out / "model").write_text(text)
            with chdir("pi"):
                put(model, out.name, study_id(out))
        return {file.stem: file.read_text() for file in Path("pi/ship").iterdir()}

    return ship


def test_studies_of_one_name_each_replace_their_own_file(ship):
    assert ship("a/shop", "same") == {"shop": "same"}
    assert ship("b/shop", "same") == {"shop": "same", "shop-2": "same"}
    assert ship("b/shop", "b") == {"shop": "same", "shop-2": "b"}
    assert ship("a/shop", "a") == {"shop": "a", "shop-2": "b"}


def test_a_file_that_the_user_put_there_stays(ship):
    ship("shop", "first")
    Path("pi/ship/shop.gguf").write_text("updated by hand")
    assert ship("shop", "second") == {"shop": "updated by hand", "shop-2": "second"}


def test_a_moved_study_keeps_its_file_and_a_copy_gets_another(ship):
    ship("a/shop", "first")
    Path("a").rename("moved")
    assert ship("moved/shop", "second") == {"shop": "second"}
    shutil.copytree("moved", "copy")
    assert ship("copy/shop", "copy") == {"shop": "second", "shop-2": "copy"}


def test_a_study_of_the_last_release_replaces_the_file_that_it_shipped(ship):
    Path("shop/devices/pi").mkdir(parents=True)
    for file in ("shop/ship.gguf", "pi/ship/shop.gguf", "pi/ship/shop-backup.gguf"):
        Path(file).write_text("old")
    record = {"format_version": 3, "published": {"ship.gguf": file_digest(Path("shop/ship.gguf"))}}
    Path("shop/outputs.json").write_text(json.dumps(record))
    for text in ("new", "newer"):
        assert ship("shop", text) == {"shop": text, "shop-backup": "old"}
