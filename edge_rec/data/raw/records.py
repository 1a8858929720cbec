"""Reads files of named fields: JSON Lines, Python literals, one JSON document, and Parquet."""

import json
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

from edge_rec.core.errors import UserError, require_build_extra
from edge_rec.data.raw.columns import Role, find_roles, normalize_name
from edge_rec.data.raw.table import DroppedRows, RawTable, Rows
from edge_rec.data.text import parse_literal

_SAMPLE = 200
_PARQUET_ROWS_AT_ONCE = 250_000

Records = Iterator[tuple[int, dict[str, Any]]]
_plain = lru_cache(maxsize=4096)(normalize_name)


def _line_records(lines: Iterable[str], drops: DroppedRows) -> Records:
    for number, line in enumerate(lines, 1):
        if line.isspace():
            drops.counts["empty"] += 1
        elif isinstance(record := parse_literal(line), dict):
            yield number, record
        else:
            drops.fault("malformed", number)


def _document_records(path: Path, text: str, drops: DroppedRows) -> Records:
    """Yield the records of an array, or of an object by id. Positions stand for line numbers."""
    try:
        document = json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}).") from error
    if isinstance(document, dict):
        if all(isinstance(value, list) for value in document.values()):
            pairs = ((user, item) for user, items in document.items() for item in items)
            only = next(iter(document.values())) if len(document) == 1 else []
            wrapped = only and isinstance(only[0], dict)
            document = only if wrapped else [{"user": user, "item": item} for user, item in pairs]
        else:
            document = [{"id": k} | v if isinstance(v, dict) else v for k, v in document.items()]
    for number, record in enumerate(document, 1):
        if isinstance(record, dict):
            yield number, record
        else:
            drops.fault("malformed", number)


def _is_one_document(head: list[str]) -> bool:
    filled = [line.strip() for line in head if line.strip()]
    if filled[0].startswith("["):
        return True
    if len(filled) > 1:
        return not any(line.startswith("{") and line.endswith("}") for line in filled)
    record = parse_literal(filled[0])
    return isinstance(record, dict) and all(isinstance(v, dict | list) for v in record.values())


def read_records(path: Path, head: list[str], rest: Iterator[str], roles: list[Role]) -> RawTable:
    drops = DroppedRows()
    if _is_one_document(head):
        kind, records = "JSON", _document_records(path, "".join(chain(head, rest)), drops)
    else:
        kind, records = "a record on each line", _line_records(chain(head, rest), drops)
    sample = list(islice(records, _SAMPLE))
    if not sample:
        raise UserError(f"{path} holds no record that can be read. Line 1 is {head[0][:80]!r}.")
    keys = list(dict.fromkeys(str(key) for _, record in sample for key in record))
    names = [None if place is None else keys[place] for place in find_roles(roles, keys, path)]
    # Amazon's records leave out a text that they lack, so the first few may all be without.
    texts = [
        role.name if role.name in ("title", "description") and roles[0].name == "id" else None
        for role in roles
    ]
    wanted = [name or text for name, text in zip(names, texts, strict=True)]
    first = [[*map(record.get, keys)] for _, record in sample]
    return RawTable(kind, names, _pick_fields(chain(sample, records), wanted), drops, keys, first)


def _pick_fields(records: Records, keys: list[str | None]) -> Rows:
    present = {key for key in keys if key}
    for number, record in records:
        if record.keys() >= present:
            yield number, [*map(record.get, keys)]  # type: ignore[arg-type]
        else:
            respelled = {_plain(str(key)): value for key, value in record.items()}
            yield number, [key and respelled.get(_plain(key)) for key in keys]


def read_parquet(path: Path, roles: list[Role]) -> RawTable:
    require_build_extra("Reading Parquet", "polars")
    import polars

    def rows(frame: polars.LazyFrame) -> Rows:
        try:
            # As whole numbers, times keep their order and their last digit, whatever their zone.
            whole = frame.with_columns(polars.col(polars.Datetime).to_physical()).collect()
            yield from enumerate(whole.iter_rows(buffer_size=_PARQUET_ROWS_AT_ONCE), 1)
        except polars.exceptions.PolarsError as error:
            raise UserError(f"{path} is damaged or cut short ({error}).") from error

    frame = polars.scan_parquet(path, glob=False)
    first, header = [row for _, row in rows(frame.head(_SAMPLE))], frame.collect_schema().names()
    names = [None if place is None else header[place] for place in find_roles(roles, header, path)]
    picked = [(polars.col(n) if n else polars.lit(None)).alias(str(i)) for i, n in enumerate(names)]
    return RawTable("Parquet", names, rows(frame.select(picked)), DroppedRows(), header, first)
