"""Reads MiniOneRec's info file, whose lines hold an item's semantic code, title and id."""

from pathlib import Path
from typing import NamedTuple

from edge_rec.core.errors import UserError
from edge_rec.core.inputs import protect
from edge_rec.core.reading import read_text
from edge_rec.data.code_text import CODE_TOKEN, tokens_of
from edge_rec.data.raw.delimited import unquoted
from edge_rec.data.raw.ids import plain_id
from edge_rec.data.text import field_text


class ItemInfo(NamedTuple):
    codes: dict[str, tuple[str, ...]]
    titles: dict[str, str]


def is_info_file(path: Path) -> bool:
    return bool(CODE_TOKEN.match(read_text(path).lstrip().lstrip('"')))


def read_info_file(path: Path) -> ItemInfo:
    protect(path)
    info = ItemInfo({}, {})
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        code, *fields = (unquoted(field.strip()) for field in line.strip().split("\t"))
        tokens, item = tokens_of(code), plain_id(fields[-1]) if len(fields) > 1 else None
        if not tokens or "".join(tokens) != code or not item:
            raise UserError(
                f"{path}, line {number}: expected a code such as <a_1><b_7>, a title and an id, "
                "with tabs between them."
            )
        if info.codes.setdefault(item, tokens) != tokens:
            raise UserError(f"{path}, line {number}: item {item!r} already has another code.")
        info.titles[item] = field_text(" ".join(fields[:-1]))
    return info
