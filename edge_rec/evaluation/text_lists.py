"""Describe a list in free text for a run's line, in the same way for every source of one."""

from edge_rec.evaluation.metrics import rank_of
from edge_rec.evaluation.runs.records import LineDetails
from edge_rec.lists.matching import MatchedList


def text_details(text: str, matched: MatchedList, target: str) -> LineDetails:
    return {
        "text": text,
        "parse": matched.counts,
        "exact_rank": rank_of(target, matched.exact_items),
        "written": matched.written,
        "seen": matched.seen,
    }
