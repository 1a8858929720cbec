"""`eval`: ask a model for each user's top K, and measure the answers and their cost."""

import logging
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from edge_rec.core import machine, progress
from edge_rec.data.dataset import Dataset
from edge_rec.data.split import Case, held_out
from edge_rec.evaluate.list_figures import list_figures
from edge_rec.evaluate.metrics import K, mean_metrics, ndcg
from edge_rec.evaluate.protocol import Protocol
from edge_rec.evaluate.runs import Line, add_context, line_rank, new_run, summarise, write_run
from edge_rec.evaluate.subjects import subject_for
from edge_rec.evaluate.worker import Worker
from edge_rec.prompts.spec import SpecRequest
from edge_rec.runtime.options import EngineName, Serving

log = logging.getLogger(__name__)


def evaluate(
    model: str,
    dataset: Dataset,
    out: Path,
    *,
    protocol: Protocol,
    request: SpecRequest,
    engine: EngineName | None = None,
    threads: int | None = None,
) -> dict[str, Any]:
    """Evaluate a GGUF file, `popularity` or `markov`. Writes the run and returns its summary."""
    serving = Serving(engine, threads or machine.default_threads(), protocol.beams, K)
    subject = subject_for(model, dataset, protocol, request, serving)
    cases = held_out(dataset, protocol.split, protocol.users, protocol.seed)
    with new_run(out) as folder:
        with Worker(subject.start, model) as worker:
            lines = _answer_all(worker, cases, protocol.exclude_seen, out.resolve().name)
            peak = worker.peak_rss_bytes()
        add_context(lines, cases, dataset)
        p50, p95 = np.percentile([line["latency_ms"] for line in lines], [50, 95]).tolist()
        summary = summarise(Path(model).name, dataset, protocol.model_dump(), lines) | {
            **_likelihood_figures(lines),
            **list_figures(lines),
            "latency_ms": {"p50": p50, "p95": p95},
            "peak_rss_bytes": peak,
            **subject.facts,
            **worker.description,
            "machine": machine.describe(),
        }
        write_run(folder, summary, lines)
    return summary


def _answer_all(worker: Worker, cases: list[Case], exclude_seen: bool, name: str) -> list[Line]:
    lines, gain = [], 0.0
    with progress.task(f"Evaluating {name}", len(cases), "users") as update:
        worker.answer(cases[0], exclude_seen)  # Warm-up: pages the weights in, and is not counted.
        for done, case in enumerate(cases, 1):
            line = {"user": case.user, "target": case.target} | worker.answer(case, exclude_seen)
            lines.append(line)
            gain += ndcg(line_rank(line), K)
            update(done, f"NDCG@{K} {gain / done:.4f}")
    return lines


def _likelihood_figures(lines: list[Line]) -> dict[str, Any]:
    """What only a language model has."""
    if "target_score" not in lines[0]:
        return {}
    shortened = sum(line["dropped_items"] > 0 for line in lines)
    if shortened:
        log.warning("%d users' histories lost their oldest items to fit the prompt.", shortened)
    figures: dict[str, Any] = {
        "mean_target_score": fmean(line["target_score"] for line in lines),
        "shortened_histories": shortened,
    }
    if "path_rank" in lines[0]:
        figures["shared_path_metrics"] = mean_metrics([line["path_rank"] for line in lines])
    return figures
