"""Reads the files of a given split, as MiniOneRec, RecBole and Amazon's publishers store one."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from edge_rec.data.leaks import Row
from edge_rec.data.raw.column_choice import read_log
from edge_rec.data.raw.columns import MissingColumnError, Role
from edge_rec.data.raw.formats import read_table
from edge_rec.data.raw.ids import listed_ids, plain_id
from edge_rec.data.raw.list_cells import split_list
from edge_rec.data.raw.log_columns import HISTORY_NAMES, guess_columns, log_roles
from edge_rec.data.raw.options import PrepareOptions
from edge_rec.data.raw.table import RawTable
from edge_rec.data.raw.times import UNREADABLE, TimeColumn
from edge_rec.data.raw.title_cases import TITLE_CASE_ROLES, read_title_cases
from edge_rec.data.text import field_text, parse_literal

_BESIDE_IDS = ("itemtitle", "historyitemtitle", "itemsid", "historyitemsid")


def _has_columns(path: Path, roles: list[Role], encoding: str | None = None) -> bool:
    try:
        return all(read_table(path, roles, encoding, "`prepare --encoding`").columns)
    except MissingColumnError:
        return False


def has_histories(path: Path) -> bool:
    roles = [*log_roles(PrepareOptions())[:2], Role("history", HISTORY_NAMES)]
    return _has_columns(path, roles) or _has_columns(path, TITLE_CASE_ROLES[:2])


class SplitRows:
    """Holds each file's rows. Files of one kind are read together, so their dates read alike."""

    def __init__(self, paths: Sequence[Path], options: PrepareOptions) -> None:
        self.rows: dict[Path, list[Row]] = {}
        self.titles: dict[str, str] = {}
        self.codes: dict[str, tuple[str, ...]] = {}
        self._options, encoding = options, options.encoding
        roles = [*log_roles(options)[:3], Role("history", HISTORY_NAMES)]
        roles += [Role(name, (name,)) for name in _BESIDE_IDS]
        is_by_id = options.item_column or _has_columns(paths[-1], roles[:2], encoding)
        has_titles_alone = not is_by_id and _has_columns(paths[-1], TITLE_CASE_ROLES[:2], encoding)
        if has_titles_alone:
            roles = TITLE_CASE_ROLES
        tables = {p: read_table(p, roles, encoding, "--encoding", guess_columns) for p in paths}
        self.drops, names = {p: t.drops for p, t in tables.items()}, tables[paths[-1]].columns
        self.columns = {role.name: name for role, name in zip(roles[:4], names, strict=False)}
        if has_titles_alone:
            self.rows, self.titles = read_title_cases(tables)
            return
        self._read_windows({path: table for path, table in tables.items() if table.columns[3]})
        for timed in (True, False):
            plain = [
                p for p, t in tables.items() if not t.columns[3] and bool(t.columns[2]) == timed
            ]
            if plain:
                self._read_interactions(plain)

    def _read_interactions(self, paths: list[Path]) -> None:
        files = read_log(paths, self._options)
        log = files.log
        self.drops |= files.drops
        self.titles |= log.titles
        self.columns |= files.columns
        order = log.in_time_order()
        for number, path in enumerate(paths):
            own = order[files.file_of_row[order] == number]
            times = log.times[0][own].tolist() if log.times else [None] * len(own)
            values = zip(log.users[own].tolist(), log.items[own].tolist(), times, strict=True)
            self.rows[path] = [Row(log.user_ids[u], None, log.item_ids[i], t) for u, i, t in values]

    def _read_windows(self, tables: dict[Path, RawTable]) -> None:
        column = TimeColumn(", ".join(map(str, tables)), self._options)
        for path, table in tables.items():
            self.rows[path] = self._windows(path, table, column)
        timed = [path for path, table in tables.items() if table.columns[2]]
        times = column.finish()[0] if timed else np.array([UNREADABLE])
        if (times != UNREADABLE).all():
            each = iter(times.tolist())
            for path in timed:
                self.rows[path] = [row._replace(time=next(each)) for row in self.rows[path]]

    def _windows(self, path: Path, table: RawTable, times: TimeColumn) -> list[Row]:
        rows, drops, kept = [], self.drops[path], listed_ids(self._options.keep_ids)
        for line, (user, item, time, history, title, titles, code, codes) in table.rows:
            earlier = split_list(history)
            is_list = isinstance(item, list) or str(item).startswith("[")
            targets = (split_list(item) if is_list else None) or [item]
            cells = (user, *(earlier or ()), *targets)
            ids = [id for cell in cells if (id := plain_id(cell, kept))]
            if earlier is None or len(ids) < len(cells):
                drops.fault("no user, item or history", line)
                continue
            before = ids[1 : -len(targets)]
            for target in ids[-len(targets) :]:
                rows.append(Row(ids[0], before, target))
                if table.columns[2]:
                    times.add(time)
            self._note_texts(ids[1:], title, titles, code, codes)
        drops.check_mostly_read(path, len(rows))
        return rows

    def _note_texts(
        self, ids: list[str], title: object, titles: object, code: object, codes: object
    ) -> None:
        def by_item(last: object, earlier: object) -> dict[str, object]:
            earlier = parse_literal(earlier) if isinstance(earlier, str) else earlier
            if isinstance(earlier, list) and len(earlier) == len(ids) - 1:
                return dict(zip(ids, [*earlier, last], strict=True))
            return {ids[-1]: last}

        if title and not self.titles.keys() >= set(ids):
            self.titles |= {id: field_text(text) for id, text in by_item(title, titles).items()}
        if code and not self.codes.keys() >= set(ids):
            for id, text in by_item(code, codes).items():
                if tokens := re.findall(r"<[^<>]+>", str(text)):
                    self.codes[id] = tuple(tokens)
