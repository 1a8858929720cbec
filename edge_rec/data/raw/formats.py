"""Telling a file's format from its content, whatever its name."""

from itertools import islice
from pathlib import Path

from edge_rec.core.errors import UserError
from edge_rec.core.lines import first_bytes, read_lines
from edge_rec.data.raw.columns import Role
from edge_rec.data.raw.delimited import Guess, read_delimited
from edge_rec.data.raw.records import read_parquet, read_records
from edge_rec.data.raw.table import DroppedRows, RawTable

_HEAD = 200


def read_table(path: Path, roles: list[Role], guess: Guess, drops: DroppedRows) -> RawTable:
    if first_bytes(path) == b"PAR1":
        return read_parquet(path, roles)
    lines = read_lines(path)
    head = list(islice(lines, _HEAD))
    filled = [line.lstrip() for line in head if line.strip()]
    if not filled:
        raise UserError(f"{path} is empty, or starts with {_HEAD} empty lines.")
    opens_array = filled[0][:1] == "[" and filled[0][1:].lstrip()[:1] in ("", "{", "[", "]")
    if opens_array or filled[0][:1] == "{" or 2 * sum(f[:1] == "{" for f in filled) > len(filled):
        return read_records(path, head, lines, roles, drops)
    return read_delimited(path, head, lines, roles, guess, drops)
