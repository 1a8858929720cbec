"""How well a run's lists in free text could be read."""

from typing import Any

from edge_rec.evaluate.metrics import K
from edge_rec.evaluate.runs import Line
from edge_rec.prompts.matching import FUZZY_THRESHOLD, KINDS


def list_figures(lines: list[Line]) -> dict[str, Any]:
    """The summary's `parse` key, if any user's list was text."""
    parsed = [line["parse"] for line in lines if "parse" in line]
    if not parsed:
        return {}
    total = sum(sum(counts.values()) for counts in parsed)
    return {
        "parse": {
            "lines": total,
            **{kind: sum(counts[kind] for counts in parsed) / max(total, 1) for kind in KINDS},
            "short_lists": sum(len(line["items"]) < K for line in lines) / len(lines),
            "empty_lists": sum(not line["items"] for line in lines) / len(lines),
            "fuzzy_threshold": FUZZY_THRESHOLD,
        }
    }
