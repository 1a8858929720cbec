"""Finds and loads the dataset that a user names as DATA, by its folder, name or test file."""

import os
from dataclasses import replace
from functools import cache
from pathlib import Path

from edge_rec.core.errors import UserError, did_you_mean
from edge_rec.core.reading import user_path
from edge_rec.data.dataset import Dataset
from edge_rec.data.downloads import BLOB_IDS, cache_folder, fetch
from edge_rec.data.lcrec import read_folder, read_index, sequence_files
from edge_rec.data.raw.info_file import ItemInfo, is_info_file, read_info_file
from edge_rec.data.shop import generate_shop


def load_dataset(source: str, index: Path | None = None, base: Path = Path()) -> Dataset:
    """Load DATA. `index` replaces its semantic codes, and relative paths start at `base`."""
    if not index:
        return _find(source, base, None)
    path = base / index
    given = read_info_file(path) if is_info_file(path) else ItemInfo(read_index(path), {})
    dataset = _find(source, base, given)
    if not given.codes and not (base / user_path(source)).is_file():
        raise UserError(f"{path} has no semantic codes. Leave out --index.")
    return replace(dataset, codes=given.codes, index_given=True) if given.codes else dataset


def _find(source: str, base: Path, given: ItemInfo | None) -> Dataset:
    path = base / user_path(source)
    root = os.environ.get("EDGE_REC_DATA")
    named = _named_folders(user_path(root)) if root else {}
    is_name = Path(source).name == source
    if is_name and source.lower() in named:
        return read_folder(named[source.lower()])
    if is_name and source.lower() == "shop" and not sequence_files(path):
        return generate_shop()
    if is_name and source.capitalize() in BLOB_IDS and not sequence_files(path):
        return _load_published(source.capitalize())
    if path.is_dir():
        return read_folder(path)
    if path.exists():
        from edge_rec.data.case_files import read_case_file  # It imports every reader of logs.

        return read_case_file(path, given)
    if not is_name:
        raise UserError(f"The dataset folder {path} does not exist.")
    looked = f"under EDGE_REC_DATA ({root})" if root else "by name (EDGE_REC_DATA is not set)"
    raise UserError(
        f"Found no dataset {source!r}, as a folder or {looked}."
        f"{did_you_mean(source.lower(), [*named, *map(str.lower, BLOB_IDS), 'shop'])}\n"
        "Pass a folder that holds NAME.inter.json, or set EDGE_REC_DATA to that folder's parent."
    )


def _load_published(name: str) -> Dataset:
    """Load one of the paper's datasets. Its titles, the largest file, are fetched when needed."""
    cached = (cache_folder(name) / f"{name}.item.json").exists()
    dataset = read_folder(fetch(name, "inter", "index", *["item"] * cached))
    later = cache(lambda: read_folder(fetch(name, "item")))
    return dataset if cached else replace(dataset, fetch_texts=later)


def _named_folders(root: Path) -> dict[str, Path]:
    folders = sorted(root.iterdir()) if root.is_dir() else []
    readable = (folder for folder in folders if os.access(folder, os.R_OK))
    return {folder.name.lower(): folder for folder in readable if sequence_files(folder)}
