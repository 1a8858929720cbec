"""A study's device half: evaluate each row, and then time them, interleaved."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from edge_rec.core.errors import UserError
from edge_rec.data.dataset import Dataset
from edge_rec.evaluate.evaluate import evaluate
from edge_rec.evaluate.options import EvalProtocol, ExecutionOptions, TimeOptions
from edge_rec.evaluate.runs import read_timing
from edge_rec.evaluate.score import score
from edge_rec.evaluate.timing import time_runs
from edge_rec.prompts.options import PromptOptions
from edge_rec.runtime.options import EngineName
from edge_rec.study.failures import Failures

log = logging.getLogger(__name__)

SASREC_LISTS = "lists"


class PlannedRow(NamedTuple):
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
class EvalPlan:
    dataset: Dataset
    rows: list[PlannedRow]
    protocol: EvalProtocol
    rounds: int
    failures: Failures


def run_plan(
    plan: EvalPlan, out: Path, execution: ExecutionOptions, on_ready: Callable[[str], None]
) -> list[Path]:
    """Returns the runs' folders, in the order of the rows."""
    runs, served = list[Path](), list[Path]()
    for planned in plan.rows:
        row, model, engine = planned
        with plan.failures.of(row):
            folder = out / "runs" / row
            if planned.is_lists:
                score(Path(model), plan.dataset, folder, plan.protocol)
            else:
                evaluate(
                    model,
                    plan.dataset,
                    folder,
                    protocol=plan.protocol,
                    prompt=PromptOptions(),
                    execution=execution.replace(engine=engine) if engine else ExecutionOptions(),
                    replace_unfinished=True,
                )
            runs.append(folder)
            served += [folder] * bool(engine)
            on_ready(f"runs/{row}")
    if plan.rounds and not execution.scheduler:
        _time(served, plan, None if execution.workers > 1 else execution.threads)
    return runs


def _time(runs: list[Path], plan: EvalPlan, threads: int | None) -> None:
    """Unless they have all been timed together, for this many rounds, since they were made."""
    try:
        timings = [timing for run in runs if (timing := read_timing(run))]
        sessions = {(timing["contest"], len(timing["round_ms"])) for timing in timings}
        if len(timings) < len(runs) or [rounds for _, rounds in sessions] != [plan.rounds]:
            time_runs(runs, plan.dataset, TimeOptions(rounds=plan.rounds, threads=threads))
    except UserError as error:
        log.warning("The rows could not be timed together. %s", error)
