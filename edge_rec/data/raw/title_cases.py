"""Reads cases that name items by title alone, as BIGRec's and S-DPO's files do."""

import re
from collections.abc import Mapping
from pathlib import Path

from edge_rec.core.errors import UserError
from edge_rec.data.leaks import Row
from edge_rec.data.raw.columns import Role
from edge_rec.data.raw.table import RawTable
from edge_rec.data.split import MIN_ITEMS
from edge_rec.data.text import field_text

TITLE_CASE_ROLES = [
    Role("history", ("historylist", "input", "prompt"), required=True),
    Role("item", ("trueselection", "output", "completion", "chosen"), required=True),
    Role("instruction", ("instruction",)),
    Role("candidates", ("itemlist",)),
]
Cases = dict[Path, list[Row]]
_BETWEEN_TITLES = re.compile(r'"(?:\s*[,;\n]\s*|,? and )"')
_ANOTHER_LIST = re.compile(r'".*:\s*"', re.DOTALL)


def _title(text: object) -> str:
    return field_text(text).strip('" ')


def _quoted_titles(prompt: str) -> list[str]:
    """Return a prompt's one list of quoted titles, which may have quotation marks of their own."""
    titles = _BETWEEN_TITLES.split(prompt.partition('"')[2].rpartition('"')[0])
    return [] if any(map(_ANOTHER_LIST.search, titles)) else titles


def read_title_cases(tables: Mapping[Path, RawTable]) -> tuple[Cases, dict[str, str]]:
    """Return each file's rows, and all titles. An item's id is its title.

    The files name no users. A row that repeats or continues an earlier row is of the same user.
    """
    rows, titles, users = Cases(), set[str](), dict[tuple[str, ...], str]()
    for path, table in tables.items():
        rows[path], is_prompt = [], "list" not in str(table.columns[0]).lower()
        for number, (text, answer, instruction, candidates) in table.rows:
            if not isinstance(listed := text or instruction, list):
                listed = _quoted_titles(str(listed)) if is_prompt else str(text or "").split("::")
            history, target = [*filter(None, map(_title, listed))], _title(answer)
            if not history or not target or str(answer).rstrip(". ") in ("Yes", "No") * is_prompt:
                raise UserError(
                    f"{path}, record {number}: expected one list of titles in {table.columns[0]!r}"
                    f"{', in double quotes' * is_prompt}, and the next in {table.columns[1]!r}."
                )
            whole = (*history, target)
            user = users.get(whole) or users.get((*history,)) or str(sum(map(len, rows.values())))
            users[whole] = user
            if len(history) >= MIN_ITEMS:  # A full window loses its oldest item in the next row.
                users[whole[1:]] = user
            rows[path].append(Row(user, history, target))
            titles.update(whole, map(_title, candidates if isinstance(candidates, list) else ()))
    return rows, {title: title for title in sorted(titles) if title}
