"""How often do the intervals of `compare` hold the true retention?

    python benchmarks/interval_coverage.py REFERENCE_RUN RUN...

The runs' users stand for a whole population, whose differences are then known. Samples of
several sizes are drawn from it with replacement, and compared as `compare` would. The last
size is a study's: it starts from 200 users, and grows until the interval is ±2.5 points.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import typer

from edge_rec.evaluation.runs.folder import Run, read_run
from edge_rec.report.stats.paired import run_difference
from edge_rec.report.verdict.sample_size import next_users


def sample_of(run: Run, drawn: list[str]) -> Run:
    sample = replace(run, lines={str(n): run.lines[case] for n, case in enumerate(drawn)})
    vars(sample)["gains"] = {str(n): run.gains[case] for n, case in enumerate(drawn)}
    return sample


def holds(reference: Run, run: Run, drawn: list[str], users: int | None) -> bool:
    """Tell whether the interval of retention holds the truth, on a fixed or a grown sample."""
    size, wanted = 0, users or 200
    while wanted > size:
        size = wanted
        found = run_difference(sample_of(reference, drawn[:size]), sample_of(run, drawn[:size]))
        if not found or found.retained_half_width is None:
            return True  # It claims nothing.
        reach, change = found.retained_half_width, found.mean / found.reference
        wanted = users or min(next_users(size, reach), len(drawn))
    truth = sum(run.gains[case] for case in reference.gains) / sum(reference.gains.values())
    return abs(1 + change - truth) <= reach


def main(folders: list[Path], trials: int = 1000) -> None:
    reference, *runs = (read_run(folder, brief=True) for folder in folders)
    cases, rng = list(reference.lines), np.random.default_rng(0)
    print(f"{trials} samples of each size. The lowest and highest coverage of {len(runs)} rows:")
    for users in (200, 500, 1000, None):
        samples = (rng.choice(cases, users or len(cases)).tolist() for _ in range(trials))
        held = np.mean([[holds(reference, run, s, users) for run in runs] for s in samples], axis=0)
        print(f"{users or 'grown':>5}   {held.min():.1%} to {held.max():.1%}")


if __name__ == "__main__":
    typer.run(main)
