"""Reads another project's test file as a dataset, with the files that lie beside it."""

import logging
import re
from collections import defaultdict
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from edge_rec.core.errors import UserError
from edge_rec.core.inputs import protect
from edge_rec.data.code_text import tokens_of
from edge_rec.data.dataset import Case, Dataset, HeldOut, numbered
from edge_rec.data.filtering import with_titles
from edge_rec.data.given_split import GivenSplit, SplitFiles
from edge_rec.data.lcrec import read_index
from edge_rec.data.leaks import Row, cut_at_targets
from edge_rec.data.prepare import read_all_items, warn_of_faults
from edge_rec.data.raw.chat_cases import has_chat_cases, read_chat_cases
from edge_rec.data.raw.info_file import ItemInfo, read_info_file
from edge_rec.data.raw.options import PrepareOptions
from edge_rec.data.raw.split_files import SplitRows, has_histories
from edge_rec.data.raw.video_ids import VideoMap, video_map_beside
from edge_rec.data.split import MIN_ITEMS

log = logging.getLogger(__name__)

_TEST = re.compile(r"(?<![a-z])test(?![a-z])")


def read_case_file(path: Path, given: ItemInfo | None) -> Dataset:
    """Read a test file whose rows hold histories. `given` is the catalogue of --index."""
    protect(path)
    name = _TEST.sub("", path.name.partition(".")[0]).strip("_-") or "test"
    if has_chat_cases(path):
        videos = VideoMap(found) if (found := video_map_beside(path)) else None
        name += "-by-pid" if videos else "-by-code"
        dataset = _from_cases_alone(name, read_chat_cases(path, videos), path)
        return replace(dataset, codes={item: tokens_of(item) for item in dataset.items})
    if not has_histories(path):
        raise UserError(
            f"{path} is a file, not a dataset's folder, and no test file whose rows hold "
            "histories, in a column such as history_item_id, historyList or input. For a log, "
            "use `edge-rec prepare`."
        )
    dataset, titles = _with_earlier_files(name, path)
    info = given if given and not given.codes else _catalogue_beside(path, name)
    if titles and all(item == title for item, title in titles.items()):
        names = (title.strip('" ') for title in info.titles.values())
        info = ItemInfo({}, {name: name for name in names if name})
    elif info.titles and not info.codes:
        differ = 2 * len(titles.items() - info.titles.items()) > len(titles)
        if differ or titles.keys() - info.titles.keys():
            raise UserError(f"{path} has other items than its info file. Pass its own as --index.")
    other = [i for i, code in dataset.codes.items() if info.codes and info.codes.get(i) != code]
    if other:
        raise UserError(
            f"{path} and the info or index file beside it differ in the codes of {len(other):,} "
            f"items, such as {other[0]!r}. They must come from one index."
        )
    if not (given or info.codes or info.titles):
        log.warning(
            "The catalogue is only the %d items that the files name, so the figures may be too "
            "high. Pass --index: the codes, or lines of a title, a tab and an id.",
            len({*dataset.items, *titles}),
        )
    texts = {item: (title, "") for item, title in (titles | info.titles).items()}
    dataset = replace(dataset, codes={**dataset.codes, **info.codes})
    return with_titles(dataset, texts, dataset.items, keep_all=True)


def _with_earlier_files(name: str, path: Path) -> tuple[Dataset, dict[str, str]]:
    """Return the split and its titles. The validation file trains if no training file is there."""
    parts = _part_beside(path, "train"), _part_beside(path, "valid") or _part_beside(path, "val")
    earlier = [part for part in parts if part]
    protect(*earlier)
    if earlier:
        log.info("Reading %s, with %s.", path, " and ".join(map(str, earlier)))
        files = SplitFiles(earlier[0], earlier[1] if len(earlier) > 1 else None, path)
        split = GivenSplit(files, PrepareOptions())
        dataset, read = split.dataset(name), split.read
    else:
        read = SplitRows([path], PrepareOptions())
        cases = numbered((r.user, r.history, [r.target]) for r in read.rows[path] if r.history)
        alone = _from_cases_alone(name, cases, path, has_users="user" in read.columns)
        dataset = replace(alone, codes=read.codes)
    for file, drops in read.drops.items():
        warn_of_faults(file, drops)
    return dataset, read.titles


def _part_beside(test: Path, part: str) -> Path | None:
    """Return the file that has `part` for "test" in its name, or in its folder's, or in both."""
    test = test.absolute()
    name, folder = (_TEST.sub(part, each.name) for each in (test, test.parent))
    places = (test.with_name(name), test.parent.parent / folder / name)
    return next((place for place in places if place != test and place.is_file()), None)


def _catalogue_beside(test: Path, name: str) -> ItemInfo:
    """Read MiniOneRec's info file or else its index, or RecBole's item file, if one is there."""
    folder = test.absolute().parent
    if (info := folder.parent / "info" / f"{name}.txt").is_file():
        return read_info_file(info)
    indexes = [*folder.glob("*.index.json"), *folder.parent.glob("index/*.index.json")]
    own = [file for file in indexes if f"{name}_".startswith(f"{file.name.partition('.')[0]}_")]
    codes = read_index(max(own, key=lambda file: len(file.name))) if own else {}
    if not (items := folder / f"{name}.item").is_file():
        return ItemInfo(codes, {})
    protect(items)
    texts = read_all_items(items, PrepareOptions())
    return ItemInfo(codes, {item: title for item, (title, _) in texts.items()})


def _from_cases_alone(
    name: str, cases: tuple[Case, ...], path: Path, *, has_users: bool = True
) -> Dataset:
    """Return a dataset whose training part is what each user's histories hold before any target.

    The last item of each such sequence is held out for validation.
    """
    by_user = defaultdict[str, list[Case]](list)
    for case in cases:
        by_user[case.user].append(case)
    starts = {user: _before_any_target(own) for user, own in by_user.items()}
    if not has_users:  # Any history may be a later window of another case's user.
        cut_at_targets({"": [*starts.values()]}, [Row("", [*c.history], c.target) for c in cases])
    sequences, validation = dict[str, tuple[str, ...]](), []
    for user, items in starts.items():
        if len(items) >= MIN_ITEMS:
            validation.append((user, items[:-1], items[-1:]))
            items = items[:-1]
        sequences |= {user: tuple(items)} if items else {}
    if not validation:
        raise UserError(f"No history in {path} has the {MIN_ITEMS} items that calibration needs.")
    held_out = HeldOut("given", {"valid": numbered(validation), "test": cases})
    return Dataset(name, sequences, held_out=held_out)


def _before_any_target(cases: list[Case]) -> list[str]:
    targets = {target for case in cases for target in case.targets} if len(cases) > 1 else set()
    return max(([*takewhile(lambda i: i not in targets, c.history)] for c in cases), key=len)
