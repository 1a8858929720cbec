"""Reads a file of items' titles and descriptions."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from edge_rec.core.errors import UserError
from edge_rec.core.reading import EncodingError
from edge_rec.data.raw.columns import ID_NAME, Role, normalize_name
from edge_rec.data.raw.formats import read_table
from edge_rec.data.raw.ids import plain_id
from edge_rec.data.raw.log_columns import ITEM_NAMES, TITLE_NAMES
from edge_rec.data.raw.options import PrepareOptions
from edge_rec.data.raw.table import DroppedRows
from edge_rec.data.text import field_text

_DESCRIPTIONS = ("description", "productdescription", "itemdescription", "genres", "class")


@dataclass(frozen=True)
class ItemFile:
    columns: dict[str, str | None]
    texts: dict[str, tuple[str, str]]
    """The title and the description of each item that was asked for and found."""
    drops: DroppedRows
    example: str | None
    """One of the file's ids, for error messages."""
    rivals: list[str]
    """The other columns that have the names of ids."""


def _guess(delimiter: str, rows: list[list[str]]) -> list[int | None] | None:
    """Return the columns of MovieLens's movies.dat and u.item, which have no header."""
    if not rows or len(rows[0]) < 3 or delimiter not in ("::", "|"):
        return None
    return [0, 1, 2 if delimiter == "::" else None]


def read_item_file(
    path: Path,
    known: set[str],
    options: PrepareOptions,
    log_column: str | None = None,
    *,
    only_known: bool = True,
) -> ItemFile:
    """Read titles and descriptions, by the column of ids that holds the `known` items.

    `log_column` names the log's column that they came from. Without a log, the file may list new
    items alone, so another column's overlap is a reason to ask and not to switch.
    """
    read = partial(_read_in_encoding, path, known if only_known else None, log_column)
    first = read(options)
    found = {str(first.columns["id"]): first}
    is_named = normalize_name(log_column or "") == normalize_name(str(first.columns["id"]))
    if options.id_column is not None or not known or (is_named and first.texts.keys() >= known):
        return first
    rivals = (n for n in first.rivals if log_column or normalize_name(n) in (*ITEM_NAMES, "id"))
    found |= {name: read(options.replace(id_column=name)) for name in rivals}
    counts = {name: len(known & file.texts.keys()) for name, file in found.items()}
    own, *others = counts.values()
    if own + is_named > max(others, default=0) or not max(counts.values()):
        return first
    best, *close = (name for name in found if 2 * counts[name] > max(counts.values()))
    agree = all(found[name].texts == found[best].texts for name in close)
    if agree and (log_column or found[best] is first):
        return found[best]
    shares = ", ".join(f"{name!r} holds {count:,}" for name, count in counts.items())
    raise UserError(
        f"Cannot tell which column of {path} holds the ids. Of the {len(known):,} known items, "
        f"{shares}. Pass --id-column, such as --id-column {max(counts, key=counts.__getitem__)!r}."
    )


def _read_in_encoding(
    path: Path, wanted: set[str] | None, log_column: str | None, options: PrepareOptions
) -> ItemFile:
    if options.encoding and not options.items_encoding:
        # --encoding may have been passed for the log alone, and would garble a UTF-8 file.
        with suppress(EncodingError):
            return _read(path, wanted, log_column, options.replace(encoding=None))
    return _read(path, wanted, log_column, options)


def _read(
    path: Path, wanted: set[str] | None, log_column: str | None, options: PrepareOptions
) -> ItemFile:
    as_in_log = [name] if ID_NAME.search(name := normalize_name(log_column or "")) else []
    roles = [
        Role("id", (*as_in_log, *ITEM_NAMES, "id"), options.id_column, required=True),
        Role("title", TITLE_NAMES, options.title_column),
        Role("description", _DESCRIPTIONS, options.description_column),
    ]
    flag = "--items-encoding (a log's is --encoding)"
    table = read_table(path, roles, options.items_encoding or options.encoding, flag, _guess)
    texts: dict[str, tuple[str, str]] = {}
    example = None
    for line, (raw, title, description) in table.rows:
        if (item := plain_id(raw, wanted or ())) is None:
            table.drops.fault("no id", line)
            continue
        example = example or item
        if item in texts:
            table.drops.counts["repeated id"] += 1
        # Of an id's rows, the first that has a title counts.
        if (wanted is None or item in wanted) and not texts.get(item, ("", ""))[0]:
            texts[item] = field_text(title), field_text(description)
    columns = {role.name: name for role, name in zip(roles, table.columns, strict=True)}
    others = (name for name in table.header if name.strip() != columns["id"])
    rivals = [name for name in others if ID_NAME.search(normalize_name(name))]
    return ItemFile(columns, texts, table.drops, example, rivals)
