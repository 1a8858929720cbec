"""How much memory does `compare` take for large runs?

    python benchmarks/compare_memory.py out/large --runs 8 --users 50000

The runs are synthetic, with lines as long as those of `eval`.
"""

import random
import shutil
from pathlib import Path

import typer
from measuring import measure

from edge_rec.data.sources import load_dataset
from edge_rec.evaluation.options import EvalProtocol
from edge_rec.evaluation.runs.folder import summarise, write_run
from edge_rec.evaluation.runs.records import Line
from edge_rec.evaluation.runs.totals import RunTotals


def line(user: int) -> Line:
    return {
        "user": f"A{user:013}",
        "target": f"B{user % 500:09}",
        "items": [f"B{item:09}" for item in random.sample(range(20_000), 10)],
        "scores": [random.random() for _ in range(10)],
        "target_score": random.random(),
        "latency_ms": random.random(),
        "prompt_ms": random.random(),
        "search_ms": random.random(),
        "path_rank": None,
        "prompt_tokens": 20,
        "search_tokens": 40,
        "dropped_items": 0,
        "history_length": user % 30,
        "target_popularity": user % 400,
    }


def main(scratch: Path, runs: int = 8, users: int = 50_000) -> None:
    random.seed(0)
    scratch.mkdir(parents=True)
    for number in range(runs):
        lines, totals = [line(user) for user in range(users)], RunTotals({})
        for each in lines:
            totals.add(each)
        summary = summarise("large", load_dataset("shop"), EvalProtocol().as_stored(), totals)
        del summary["latency_ms"]  # With it, a summary needs all the facts of a machine.
        (scratch / str(number)).mkdir()
        write_run(scratch / str(number), summary, lines)
    _, seconds, peak = measure("compare", *sorted(scratch.iterdir()))
    print(f"{runs} runs of {users:,} users: {seconds:.1f} s, {peak / 1e6:.0f} MB")
    shutil.rmtree(scratch)


if __name__ == "__main__":
    typer.run(main)
