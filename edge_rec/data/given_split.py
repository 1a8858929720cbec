"""Turns a split that somebody else made into a dataset, with no held-out row in its training part.

A row is a history and its target. In a file without histories, a row is an interaction, and its
history is all that the earlier files hold of its user.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from edge_rec.core.errors import UserError
from edge_rec.data import leaks
from edge_rec.data.dataset import Dataset, HeldOut, numbered
from edge_rec.data.leaks import MAX_LEAKED_SHARE, Row
from edge_rec.data.raw.options import PrepareOptions
from edge_rec.data.raw.split_files import SplitRows
from edge_rec.data.split import MIN_ITEMS

_Cases = list[tuple[str, Sequence[str], list[str]]]


class SplitFiles(NamedTuple):
    train: Path
    valid: Path | None
    test: Path


class GivenSplit:
    def __init__(self, files: SplitFiles, options: PrepareOptions) -> None:
        paths = [path for path in files if path]
        if len({path.resolve() for path in paths}) < len(paths):
            raise UserError("One file is named for two parts of the split.")
        self._files, self._options, self.read = files, options, SplitRows(paths, options)
        self._rows, self._drops = self.read.rows, self.read.drops
        self.rows_read = sum(len(self._rows[p]) + self._drops[p].counts.total() for p in paths)

    def dataset(self, name: str) -> Dataset:
        """Build the dataset. Without a validation file, each sequence's last item validates."""
        train, valid, test = self._files
        self._remove_copies()
        is_random = self._check_time_order()
        sequences = self._training_sequences()
        past = defaultdict(list, {user: list(items) for user, items in sequences.items()})
        validation = self._cases(valid, past) if valid else []
        for row in self._rows[valid] if valid else ():
            if row.history:
                past[row.user] = list(row.history)
            past[row.user].append(row.target)
        testing = self._cases(test, past)
        for user, items in () if valid else sequences.items():
            if len(items) >= MIN_ITEMS:
                target = items.pop()
                validation.append((user, items, [target]))
        if not validation:
            raise UserError(f"No sequence of {train} has {MIN_ITEMS} items. Pass --valid.")
        by = "random" if is_random else "given"
        cases = HeldOut(by, {"valid": numbered(validation), "test": numbered(testing)})
        trained = {user: tuple(items) for user, items in sequences.items()}
        return Dataset(name, trained, codes=self.read.codes, held_out=cases)

    def _remove(self, path: Path, places: set[int], reason: str) -> None:
        self._rows[path] = [row for n, row in enumerate(self._rows[path]) if n not in places]
        self._drops[path].counts[reason] += len(places)

    def _refuse_leak(self, count: int, path: Path, usual_share: float = 0.0) -> None:
        rows = self._rows[self._files.test]
        if count > (MAX_LEAKED_SHARE + 2 * usual_share) * len(rows):
            unsure = rows[0].history is None and None in (rows[0].time, self._rows[path][0].time)
            raise UserError(
                f"{count:,} of the {len(rows):,} test cases are also in {path}, so a model would "
                "learn their answers. Split each user's rows by time, and give each to one file."
                + " If they are repeat purchases, add the times or pass --keep-repeats."
                * unsure
            )

    def _remove_copies(self) -> None:
        train, valid, test = self._files
        rates = leaks.repeat_rates(self._rows[train], declared=self._options.keep_repeats)
        for earlier, later in ((train, test), (valid, test), (train, valid)):
            if earlier and later:
                found = leaks.find_copies(self._rows[earlier], self._rows[later], rates)
                if later == test:
                    self._refuse_leak(found.copied, earlier, found.usual_share)
                self._remove(earlier, found.places, f"in {earlier.name} and also in {later.name}")

    def _check_time_order(self) -> bool:
        """Tell whether the split is random. If not, remove any rows that follow the test's."""
        test = self._rows[self._files.test]
        later = {p: leaks.find_later_rows(self._rows[p], test) for p in self._files[:2] if p}
        if any(share > MAX_LEAKED_SHARE for _, share in later.values()):
            return True
        for path, (places, _) in later.items():
            self._remove(path, places, "later than a test row of its user")
        return False

    def _training_sequences(self) -> dict[str, list[str]]:
        train, valid, test = self._files
        pieces = {user: _join_windows(own) for user, own in _by_user(self._rows[train]).items()}
        for path in filter(None, (test, valid)):
            found, cut = leaks.cut_at_targets(pieces, self._rows[path])
            if path == test:
                self._refuse_leak(found, train)
            self._drops[train].counts[f"a target of {path.name}, or after one"] += cut
        return {
            user if number == 1 else f"{user} ({number})": items
            for user, own in pieces.items()
            for number, items in enumerate(own, 1)
        }

    def _cases(self, path: Path, past: dict[str, list[str]]) -> _Cases:
        """Make a case of each row, or of each user. Cases with one history share it."""
        rows, cases = self._rows[path], _Cases()
        has_histories = bool(rows) and rows[0].history is not None
        by_user = self._options.cases == "user" if self._options.cases else not has_histories
        shared = {user: tuple(past[user]) for user in {row.user for row in rows}}
        for own in _by_user(rows).values() if by_user else ([row] for row in rows):
            user, targets = own[0].user, [row.target for row in own]
            history = _earliest_history(own) if has_histories else shared[user]
            if history:
                cases.append((user, history, targets))
            else:
                self._drops[path].counts["a target without a history"] += len(own)
        if not cases:
            raise UserError(f"No row of {path} has a target and a history.")
        return cases


def _by_user(rows: list[Row]) -> dict[str, list[Row]]:
    by_user = defaultdict(list)
    for row in rows:
        by_user[row.user].append(row)
    return by_user


def _earliest_history(rows: list[Row]) -> list[str]:
    """Return the history that holds the fewest of the rows' targets."""
    targets = {row.target for row in rows}
    return min((row.history or [] for row in rows), key=lambda h: sum(i in targets for i in h))


def _join_windows(rows: list[Row]) -> list[list[str]]:
    """Join a user's rows, which are windows in any order, into sequences. A gap starts another."""
    if rows[0].history is None:
        return [[row.target for row in rows]]
    waiting: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for row in rows:
        waiting[tuple(row.history or ())].append(row.target)
    lengths = sorted({len(history) for history in waiting}, reverse=True)
    ends = {(*h, t)[-n:] for h, targets in waiting.items() for t in targets for n in lengths if n}
    pieces = []
    for history in sorted(waiting, key=lambda history: (history in ends, len(history))):
        while waiting[history]:
            items, window = list(history), history
            while waiting.get(window):
                items.append(waiting[window].pop(0))
                windows = (tuple(items[-n:]) for n in lengths if 0 < n <= len(items))
                window = next((w for w in windows if waiting.get(w)), (*items, ""))
            pieces.append(items)
    return pieces
