"""Tells a file's format from its content, whatever its name."""

from itertools import islice
from pathlib import Path

from edge_rec.core import archives
from edge_rec.core.errors import UserError
from edge_rec.core.lines import first_bytes, read_lines
from edge_rec.data.raw.columns import Role
from edge_rec.data.raw.delimited import Guess, read_delimited
from edge_rec.data.raw.records import read_parquet, read_records
from edge_rec.data.raw.table import RawTable

_HEAD = 200
_MOVIELENS = {"ratings.csv": "movies.csv", "ratings.dat": "movies.dat", "u.data": "u.item"}


def unpack(path: Path, folder: Path) -> tuple[Path, Path | None]:
    """Return the file to read, unpacked if it is a zip archive, and MovieLens's item file."""
    if not (members := archives.zip_members(path)) or archives.is_workbook(members):
        return path, None
    log = next((name for name in members if name in _MOVIELENS or len(members) == 1), None)
    if log is None:
        raise UserError(f"{path} holds {', '.join([*members][:5])}. Unpack it, and name the log.")
    items = members.get(_MOVIELENS.get(log, ""))
    item_file = archives.extract(path, items, folder) if items else None
    return archives.extract(path, members[log], folder), item_file


def read_table(
    path: Path, roles: list[Role], encoding: str | None, flag: str, guess: Guess | None = None
) -> RawTable:
    """Open a table in any format. A refusal tells the user to name the encoding with `flag`."""
    if first_bytes(path) == b"PAR1":
        return read_parquet(path, roles)
    is_workbook = archives.is_workbook(archives.zip_members(path))
    lines = archives.workbook_lines(path) if is_workbook else read_lines(path, encoding, flag)
    head = list(islice(lines, _HEAD))
    filled = [line.lstrip() for line in head if line.strip()]
    if not filled:
        raise UserError(f"{path} is empty, or starts with {_HEAD} empty lines.")
    opens_array = filled[0][:1] == "[" and filled[0][1:].lstrip()[:1] in ("", "{", "[", "]")
    if opens_array or filled[0][:1] == "{" or 2 * sum(f[:1] == "{" for f in filled) > len(filled):
        return read_records(path, head, lines, roles)
    return read_delimited(path, head, lines, roles, guess)
