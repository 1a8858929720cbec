"""What keeps a file from being recommended, whatever the budgets."""

from typing import NamedTuple

from edge_rec.core.provenance import FEWEST_EPOCHS
from edge_rec.evaluation.baselines.counts import BASELINES
from edge_rec.report.stats.paired import run_difference
from edge_rec.report.stats.rows import ComparedRun


class BelowBaseline(NamedTuple):
    file: ComparedRun
    baseline: ComparedRun


class HardlyTrained(NamedTuple):
    file: ComparedRun
    epochs: float


Objection = BelowBaseline | HardlyTrained


def baselines_among(entries: list[ComparedRun]) -> list[ComparedRun]:
    """Return the built-in baselines and any scored lists of ids, such as SASRec's.

    Lists in text are another language model's, and scored lists in the first row are the reference.
    """
    return [
        entry
        for entry in entries
        if not entry.is_file
        and (entry.row["model"] in BASELINES or not (entry is entries[0] or "parse" in entry.row))
    ]


def is_measurably_better(entry: ComparedRun, than: ComparedRun, rows: int) -> bool:
    found = run_difference(than.quality_run, entry.quality_run, rows - 1)
    return found is not None and found.low > 0


def objections_to(file: ComparedRun, entries: list[ComparedRun]) -> list[Objection]:
    """Return the objections to a file. One that beats every baseline has trained enough."""
    baselines, objections = baselines_among(entries), list[Objection]()
    if better := [each for each in baselines if is_measurably_better(each, file, len(entries))]:
        objections.append(BelowBaseline(file, max(better, key=lambda each: each.paired_quality)))
    training = file.row["provenance"].get("training")
    if training and training["epochs"] < FEWEST_EPOCHS:
        beaten = [is_measurably_better(file, each, len(entries)) for each in baselines]
        if not beaten or not all(beaten):
            objections.append(HardlyTrained(file, training["epochs"]))
    return objections
