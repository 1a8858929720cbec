"""Compute the metrics of lists that another system made, for `score`."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from edge_rec.core.errors import UserError
from edge_rec.core.inputs import protect
from edge_rec.data.dataset import Case, Dataset
from edge_rec.data.raw.ids import plain_id
from edge_rec.evaluation.cases import cases_for
from edge_rec.evaluation.given_lists.list_files import GivenList, case_ids, read_lists
from edge_rec.evaluation.options import EvalProtocol
from edge_rec.evaluation.runs.folder import LineAnnotator, new_run, summarise, write_run
from edge_rec.evaluation.runs.records import Line, RunSummary, items_of
from edge_rec.evaluation.runs.totals import RunTotals
from edge_rec.evaluation.text_lists import text_details
from edge_rec.lists.matching import Matcher
from edge_rec.lists.reranking import read_order, with_articles_first
from edge_rec.prompts.items import answer_texts, item_codes

log = logging.getLogger(__name__)

_KNOWN_OF_ANY_LISTS = {"protocol", "split", "users", "seed", "cutoffs", "metric", "candidates"}


def score(
    lists: Path,
    dataset: Dataset,
    out: Path | None,
    protocol: EvalProtocol,
    *,
    listed_users: bool = False,
    is_own: bool = False,
) -> RunSummary:
    """Score each user's list as it stands. A user without one is a miss, unless `listed_users`.

    A study's own lists lack seen items only by the protocol, or because validation chose that.
    """
    protect(lists)
    given = read_lists(lists, dataset, protocol.split)
    cases = _cases_to_score(given, lists, dataset, protocol, listed_users)
    reader = _ListReader(dataset, lists, protocol, given.values())
    lines = [reader.line(case, given.get(case.id, GivenList())) for case in cases]
    _check_items(lines, lists, dataset)
    for line, case in zip(lines, cases, strict=True):
        if dataset.held_out:  # No model of this dataset can list a new item, so no other may.
            _blank_items(line, (set(case.targets) - dataset.occurring).__contains__)
    if protocol.candidates:
        _keep_candidates(lines, cases, protocol.list_length, lists)
    annotator, totals = LineAnnotator(dataset, protocol), RunTotals(protocol.as_stored())
    for number, (line, case) in enumerate(zip(lines, cases, strict=True)):
        annotator.add(line, case, number)
        totals.add(line)

    if missing := sum(case.id not in given for case in cases):
        log.warning(
            "%d of %d users have no line, and count as misses. --listed-users leaves them out.",
            *(missing, len(cases)),
        )
    longest = max(len(items_of(line)) for line in lines)
    if not protocol.candidates and longest < protocol.list_length:
        log.warning(
            "No list has over %d items, so the figures at larger cutoffs are too low.", longest
        )

    # How the lists were searched is not known here, so the run claims nothing about it.
    stated = {
        key: value if key in _KNOWN_OF_ANY_LISTS else None
        for key, value in protocol.as_recorded().items()
    }
    stated["users"] = len(cases) if listed_users else protocol.users
    stated["exclude_seen"] = _excludes_seen(lines, cases, protocol.exclude_seen, lists)
    summary = summarise(lists.name, dataset, stated, totals)
    if is_own and summary["protocol"]["exclude_seen"] is None:
        summary["protocol"]["exclude_seen"], summary["drops_seen"] = False, True
    summary["users_without_list"] = missing
    if out:
        with new_run(out) as folder:
            write_run(folder, summary, lines)
    return summary


def _cases_to_score(
    given: dict[str, GivenList],
    path: Path,
    dataset: Dataset,
    protocol: EvalProtocol,
    listed_users: bool,
) -> list[Case]:
    known = case_ids(dataset)
    if len(outsiders := [user for user in given if user not in known]) == len(given):
        raise UserError(
            f"None of the {len(given)} users in {path} is in {dataset.label}, whose ids look "
            f"like {next(iter(dataset.sequences))!r}. Is it the right dataset?"
        )
    if outsiders:
        log.warning("%d lines are of users not in the dataset: %r…", len(outsiders), outsiders[0])
    cases = cases_for(dataset, protocol)
    later = [case for case in cases if case.number > 1 and case.user in given]
    if later and not any(case.id in given for case in later):
        raise UserError(
            f"{path} has one list for each user, but {dataset.label} has several cases for "
            f"{later[0].user!r}. Give a line for each case, or run `prepare` again with "
            "--cases user, which makes a user's rows one case with several targets."
        )
    if not (listed := [case for case in cases if case.id in given]):
        raise UserError(f"No user in {path} has a target among the users asked for.")
    return listed if listed_users else cases


class _ListReader:
    """Turns given lists into lines of item ids. Lists of ids alone need no titles."""

    def __init__(
        self, dataset: Dataset, path: Path, protocol: EvalProtocol, lists: Iterable[GivenList]
    ) -> None:
        self._dataset, self._path, self._k = dataset, path, protocol.list_length
        self._known, self._by_answer = set(dataset.items), protocol.preset.hit == "answer"
        self._reranks = protocol.reranks
        self._items = self._resolved({name for given in lists for name in given.items if name})

    @cached_property
    def _titles(self) -> dict[str, str]:
        return with_articles_first(answer_texts(self._dataset, "title"))

    @cached_property
    def _matcher(self) -> Matcher:
        dataset = self._dataset.with_texts(needed=False)
        titles = {item: dataset.titles.get(item) or f"Item {item}" for item in dataset.items}
        codes = {item: dataset.codes[item] for item in dataset.items if item in dataset.codes}
        return Matcher(titles, codes, item_codes(dataset, "atomic"))

    def line(self, case: Case, given: GivenList) -> Line:
        target = given.target
        if target and not self._is_target(target, case):
            raise UserError(
                f"{self._path} gives user {case.user!r} the target {target!r}, but here it is "
                f"{case.target!r}. Were the lists made for another --split or dataset?"
            )
        line: Line = {"user": case.user, "target": case.target, "items": []}
        if given.text is None:
            groups = [self._items[name] if name else [None] for name in given.items]
            return {**line, "items": self._ranked(groups, case)}
        if self._reranks:
            shown = {i: self._titles[i] for i in case.candidates or () if i in self._titles}
            matched = read_order(given.text, shown, case.history)
        else:
            matched = self._matcher.match(given.text, self._k, case.history)
        if self._by_answer:
            groups = [group or [None] for group in matched.groups]
            return {**line, "items": self._ranked(groups, case), "text": given.text}
        return {**line, "items": matched.items, **text_details(given.text, matched, case.target)}

    def _ranked(self, groups: list[Sequence[str | None]], case: Case) -> list[str | None]:
        """Give each item of each entry a rank, or else each entry one, as a target if it can be."""
        if not self._by_answer:
            return [item for group in groups for item in group]
        return [next((t for t in case.targets if t in group), group[0]) for group in groups]

    def _is_target(self, name: str, case: Case) -> bool:
        is_id = name in case.targets or plain_id(name) in case.targets
        return is_id or not {*self._matcher.items_named(name)}.isdisjoint(case.targets)

    def _resolved(self, names: set[str]) -> Mapping[str, Sequence[str | None]]:
        """Return each entry's items. A file holds ids, or else titles or codes: whichever fit more.

        So the title "47" is not item 47, and the unknown id 300 is not the film.
        """
        ids = {name: name if name in self._known else plain_id(name) or name for name in names}
        as_ids = sum(item in self._known for item in ids.values())
        named = {n: self._matcher.items_named(n) for n in names} if as_ids < len(names) else {}
        as_titles = sum(map(bool, named.values()))
        has_words = any(items and not re.search(r"\d", name) for name, items in named.items())
        if as_titles + has_words <= as_ids:
            return {name: [item] for name, item in ids.items()}
        # An unknown entry keeps its rank and its text, in quotes if that is also an item's id.
        return {n: items or [repr(n) if n in self._known else n] for n, items in named.items()}


def _check_items(lines: list[Line], path: Path, dataset: Dataset) -> None:
    """Refuse a file in which nothing is known, since its figures would say nothing of a model."""
    known, names = set(dataset.items), [item for line in lines for item in items_of(line) if item]
    unknown = [name for name in names if name not in known]
    if len(unknown) == len(names):
        given = next(iter(unknown or filter(None, (line.get("text") for line in lines))), "")
        lacking = "" if dataset.titles else " The dataset has no titles."
        lacking += "" if dataset.codes or "<" not in given else " For codes, pass --index FILE."
        raise UserError(
            f"No list in {path} names an item of {dataset.label} by its id, title or semantic "
            f"code. One has {given[:80]!r}, and the ids look like {dataset.items[0]!r}.{lacking}"
        )
    if unknown:
        log.warning(
            "%d listed items are not in the dataset, such as %r. Each still takes its rank. A "
            "file's entries are all ids or all titles.",
            *(len(unknown), unknown[0]),
        )


def _blank_items(line: Line, is_barred: Callable[[str | None], bool]) -> None:
    line["items"] = [None if is_barred(item) else item for item in items_of(line)]
    if "written" in line:
        line["written"] = [None if is_barred(item) else item for item in line["written"]]
        line["exact_rank"] = None if is_barred(line["target"]) else line["exact_rank"]


def _keep_candidates(lines: list[Line], cases: list[Case], k: int, path: Path) -> None:
    changed = unranked = 0
    for line, case in zip(lines, cases, strict=True):
        candidates = {None, *(case.candidates or ())}
        kept = [item for item in items_of(line) if item in candidates]
        is_whole = case.target in kept or len(kept) >= min(k, len(candidates) - 1)
        unranked += not is_whole and 2 * len(kept) < len(items_of(line))
        changed, line["items"] = changed + (len(kept) < len(items_of(line))), kept
        if "written" in line:
            line["written"] = [item for item in line["written"] if item in candidates]
            del line["exact_rank"]
    if 2 * unranked > changed:
        raise UserError(
            f"{unranked:,} lists in {path} hold mostly items that are no candidates, and too few "
            "candidates to tell the target's rank. Leave out --candidates, or rank each user's."
        )
    if changed:
        log.warning("%d lists hold items that are no candidates, which take no rank.", changed)


def _excludes_seen(lines: list[Line], cases: list[Case], claimed: bool, path: Path) -> bool | None:
    """Tell whether the lists leave out seen items, or return None if only the user can say."""
    for line, case in zip(lines, cases, strict=True):
        if seen := set(case.history).intersection(items_of(line)):
            if claimed:
                raise UserError(
                    f"{path} lists item {min(seen)!r} for user {case.user!r}, who has seen it. "
                    "Leave out --exclude-seen, or make the lists without seen items."
                )
            return False
    return claimed or None
