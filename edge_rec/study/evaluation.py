"""The steps that need no torch: evaluate each row, and then time the rows, interleaved."""

import logging
import shutil
from dataclasses import dataclass
from pathlib import Path

from edge_rec.core.errors import UserError
from edge_rec.data.dataset import Dataset
from edge_rec.evaluation.evaluate import evaluate
from edge_rec.evaluation.given_lists.score import score
from edge_rec.evaluation.latency.timing import REQUESTS_FOR_A_P95, time_runs
from edge_rec.evaluation.options import FEWEST_ROUNDS, EvalProtocol, ExecutionOptions, TimeOptions
from edge_rec.evaluation.runs.folder import SUMMARY, read_summary, read_timing
from edge_rec.prompts.options import PromptOptions
from edge_rec.report.budgets import Budgets
from edge_rec.study.progress import Tracker
from edge_rec.study.steps import Evaluate

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    """What all the `Evaluate` steps of a study or a pack share."""

    folder: Path
    """The folder that holds their models."""
    dataset: Dataset
    protocol: EvalProtocol
    rounds: int
    fewest_requests: int = 0
    """The number of requests that each latency must come from."""


def requests_for(budgets: Budgets) -> int:
    return 0 if budgets.latency is None else REQUESTS_FOR_A_P95


def evaluate_rows(
    evaluation: Evaluation, tracker: Tracker, execution: ExecutionOptions, rebuild: bool
) -> list[Path]:
    """Run the plan's `Evaluate` steps, and return the folders of the runs that finished."""

    def run(step: Evaluate) -> None:
        out = tracker.out / step.output
        model = str(evaluation.folder / step.model) if step.reads_file else step.model
        if rebuild and (out / SUMMARY).exists():
            shutil.rmtree(out)
        if step.reads_lists:
            score(Path(model), evaluation.dataset, out, evaluation.protocol)
            return
        evaluate(
            model,
            evaluation.dataset,
            out,
            protocol=evaluation.protocol,
            prompt=PromptOptions(),
            execution=execution.replace(engine=step.engine) if step.engine else ExecutionOptions(),
            replace_unfinished=True,
        )

    for step in tracker.evaluations:
        tracker.attempt(step, run)
    finished = [step for step in tracker.evaluations if step.row not in tracker.failed_rows]
    if not execution.scheduler:
        served = [tracker.out / step.output for step in finished if step.engine]
        _time_together(served, evaluation, None if execution.workers > 1 else execution.threads)
    return [tracker.out / step.output for step in finished]


def _time_together(runs: list[Path], evaluation: Evaluation, threads: int | None) -> None:
    """Time the runs, unless they already share one timing with enough rounds and requests."""
    fewest = evaluation.fewest_requests
    if not evaluation.rounds and all(read_summary(run)["users"] >= fewest for run in runs):
        return
    options = TimeOptions(rounds=evaluation.rounds or FEWEST_ROUNDS, threads=threads)
    try:
        timings = [timing for run in runs if (timing := read_timing(run))]
        timings = [timing for timing in timings if timing["figures"]["timed_requests"] >= fewest]
        sessions = {(timing["contest"], len(timing["round_ms"])) for timing in timings}
        if len(timings) < len(runs) or [count for _, count in sessions] != [options.rounds]:
            time_runs(runs, evaluation.dataset, options, fewest)
    except UserError as error:
        log.warning("The rows could not be timed together. %s", error)
