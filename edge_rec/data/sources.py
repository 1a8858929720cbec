"""From what a user passes as DATA, a folder or a name, to a dataset."""

import os
from dataclasses import replace
from pathlib import Path

from edge_rec.core.errors import UserError, did_you_mean
from edge_rec.data.dataset import Dataset
from edge_rec.data.lcrec import read_folder, read_index, sequence_files
from edge_rec.data.shop import generate_shop


def load_dataset(source: str, index: Path | None = None, base: Path = Path()) -> Dataset:
    """Load DATA. `index` replaces its semantic codes, and relative paths start at `base`."""
    dataset = _find(source, base)
    return replace(dataset, codes=read_index(base / index)) if index else dataset


def _find(source: str, base: Path) -> Dataset:
    path = base / Path(source).expanduser()
    root = os.environ.get("EDGE_REC_DATA")
    named = _named_folders(Path(root).expanduser()) if root else {}
    is_name = Path(source).name == source
    if is_name and source.lower() in named:
        return read_folder(named[source.lower()])
    if is_name and source.lower() == "shop" and not sequence_files(path):
        return generate_shop()
    if path.is_dir():
        return read_folder(path)
    if path.exists():
        raise UserError(f"{path} is a file. Name the folder that holds NAME.inter.json.")
    if not is_name:
        raise UserError(f"The dataset folder {path} does not exist.")
    looked = f"under EDGE_REC_DATA ({root})" if root else "by name (EDGE_REC_DATA is not set)"
    raise UserError(
        f"Found no dataset {source!r}, as a folder or {looked}."
        f"{did_you_mean(source.lower(), [*named, 'shop'])}\n"
        "Pass a folder that holds NAME.inter.json, or set EDGE_REC_DATA to that folder's parent."
    )


def _named_folders(root: Path) -> dict[str, Path]:
    folders = sorted(root.iterdir()) if root.is_dir() else []
    readable = (folder for folder in folders if os.access(folder, os.R_OK))
    return {folder.name.lower(): folder for folder in readable if sequence_files(folder)}
