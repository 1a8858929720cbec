"""Read lists that have a row for each user and item, as Elliot's files and TREC runs do."""

import math
import re
from collections import defaultdict
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from edge_rec.core.errors import UserError
from edge_rec.data.raw.columns import Role
from edge_rec.data.raw.formats import read_table
from edge_rec.data.raw.ids import plain_id

_ROLES = [
    Role("case", ("case", "user", "userid", "uid", "customerid", "qid", "query", "queryid")),
    Role("item", ("item", "itemid", "iid", "movieid", "productid", "docid", "docno", "title")),
    Role("rank", ("rank", "position")),
    Role("score", ("score", "prediction", "predictedrating", "probability", "rating")),
]
_REMEDY = (
    "Give the file a header that names user, item, and either rank or score, or write JSON Lines "
    'such as {"user": "7", "items": ["3", "5"]}.'
)


def read_rank_rows(path: Path) -> dict[str, list[str]]:
    """Return each case's items, best first. Rows that tie keep the file's order."""

    def columns(_: str, rows: list[list[str]]) -> list[int | None]:
        width = max((n for row in rows for n, cell in enumerate(row, 1) if cell), default=0)
        if width == 6 and all(row[1].upper() in ("Q0", "0", "") for row in rows):
            return [0, 2, None, 4]  # trec_eval also goes by the score, and ignores the rank.
        if width not in (2, 3):
            raise UserError(f"{path} is not rows of user, item and score. {_REMEDY}")
        return [0, 1, None, 2 if width == 3 else None]

    table = read_table(path, _ROLES, None, "`iconv -f`", columns)
    case_column, item_column, rank_column, score_column = table.columns
    is_ordered = rank_column or score_column or sum(map(bool, table.header)) == 2
    if not (case_column and item_column and is_ordered):
        raise UserError(f"{path} has the columns {', '.join(table.header[:10])}. {_REMEDY}")
    scores = defaultdict[str, dict[str, float]](dict)
    for number, (case, item, rank, score) in table.rows:
        where, case, item = f"{path}, line {number}", plain_id(case), plain_id(item) or str(item)
        if not case or item in scores[case]:
            raise UserError(f"{where} has no user, or repeats a user's item. Remove that row.")
        value = _number(rank if rank_column else score if score_column else 0, where)
        scores[case][item] = -value if rank_column else value
    if malformed := table.drops.lines.get("malformed"):
        raise UserError(f"{path}, line {malformed[0]} has the wrong number of cells. Correct it.")
    if not scores:
        raise UserError(f"{path} holds no lists.")
    if score_column == "3" and _are_ranks([[*own.values()] for own in scores.values()], path):
        return {case: [*own] for case, own in scores.items()}
    return {case: sorted(own, key=own.__getitem__, reverse=True) for case, own in scores.items()}


def _number(cell: object, where: str) -> float:
    text = str(cell).strip()
    may_be_thousands = re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text)
    with suppress(ValueError):
        if not may_be_thousands and not math.isnan(value := float(text.replace(",", "."))):
            return value
    raise UserError(f"{where}: {text[:40]!r} is no rank or score, such as 3 or 0.25. {_REMEDY}")


def _are_ranks(lists: list[list[float]], path: Path) -> bool:
    """Tell whether an unnamed column holds ranks, which count up, or refuse if that is unclear."""
    values = {value for own in lists for value in own}
    rises = {a < b for own in lists for a, b in pairwise(own)}
    if not all(map(float.is_integer, values)) or (rises and min(values) not in (0, 1)):
        return False
    if not rises or (len(rises) == 2 and all(len({*own}) == len(own) for own in lists)):
        raise UserError(f"The third column of {path} may hold ranks, scores or items. {_REMEDY}")
    return rises == {True}
