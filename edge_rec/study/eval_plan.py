"""A study's device half: evaluate each row, time them in turns, and compare them."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from edge_rec.core.errors import UserError
from edge_rec.core.writing import replace_json
from edge_rec.data.dataset import Dataset
from edge_rec.evaluate.evaluate import evaluate
from edge_rec.evaluate.protocol import Execution, Protocol
from edge_rec.evaluate.runs import read_timing
from edge_rec.evaluate.score import score
from edge_rec.evaluate.timing import time_runs
from edge_rec.prompts.spec import SpecRequest
from edge_rec.report.budgets import Budgets
from edge_rec.report.compare import Comparison, compare
from edge_rec.report.exports import export
from edge_rec.runtime.options import EngineName
from edge_rec.study.failures import Failures

log = logging.getLogger(__name__)

SASREC_LISTS = "lists"


class Contestant(NamedTuple):
    row: str
    model: str
    """A GGUF file, a file of lists, or a baseline's name."""
    engine: EngineName | None
    """None unless it is a GGUF file."""

    @property
    def is_lists(self) -> bool:
        return self.model.endswith(".jsonl")

    @property
    def is_file(self) -> bool:
        return self.is_lists or self.engine is not None


@dataclass(frozen=True)
class Lineup:
    dataset: Dataset
    contestants: list[Contestant]
    protocol: Protocol
    rounds: int
    failures: Failures


def run_lineup(
    lineup: Lineup, out: Path, execution: Execution, on_ready: Callable[[str], None]
) -> Comparison:
    """The first row that finishes is the comparison's reference."""
    runs, served = list[Path](), list[Path]()
    for contestant in lineup.contestants:
        row, model, engine = contestant
        with lineup.failures.of(row):
            folder = out / "runs" / row
            if contestant.is_lists:
                score(Path(model), lineup.dataset, folder, lineup.protocol)
            else:
                evaluate(
                    model,
                    lineup.dataset,
                    folder,
                    protocol=lineup.protocol,
                    request=SpecRequest(),
                    execution=replace(execution, engine=engine) if engine else Execution(),
                    replace_unfinished=True,
                )
            runs.append(folder)
            served += [folder] * bool(engine)
            on_ready(f"runs/{row}")
    if not served:
        raise lineup.failures.as_error()
    if lineup.rounds and not execution.scheduler:
        _time(served, lineup, None if execution.workers > 1 else execution.threads)
    comparison = compare(runs, Budgets(), lineup.failures.causes)
    replace_json(out / "comparison.json", comparison.as_json())
    export(comparison, "html", out / "report.html")
    log.info("Wrote %s", out / "report.html")
    return comparison


def _time(runs: list[Path], lineup: Lineup, threads: int | None) -> None:
    """Unless they have all met in one contest since they were made."""
    try:
        contests = {(timing := read_timing(run)) and timing["contest"] for run in runs}
        if None in contests or len(contests) > 1:
            time_runs(runs, lineup.dataset, threads, lineup.rounds)
    except (UserError, RuntimeError) as error:
        log.warning("The rows could not be timed in turns. %s", error)
