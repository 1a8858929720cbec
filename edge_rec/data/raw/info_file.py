"""Reads an info file: lines of an item's title and id, after its code in MiniOneRec's."""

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
    text = read_text(path).lstrip()
    return not text.startswith("{") and "\t" in text


def read_info_file(path: Path) -> ItemInfo:
    protect(path)
    info = ItemInfo({}, {})
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        *texts, id = (unquoted(field).strip() for field in line.rstrip().split("\t"))
        code = texts.pop(0) if texts and CODE_TOKEN.match(texts[0]) else ""
        tokens, item = tokens_of(code), plain_id(id)
        if "".join(tokens) != code or not texts or not item:
            raise UserError(
                f"{path}, line {number}: expected a title and an id, perhaps after a code such as "
                "<a_1><b_7>, with tabs between them."
            )
        title = field_text(" ".join(texts))
        if info.titles.setdefault(item, title) != title or info.codes.get(item, tokens) != tokens:
            raise UserError(f"{path}, line {number}: item {item!r} has another line before it.")
        info.codes.update({item: tokens} if tokens else {})
    return info
