"""How often do the intervals of `compare` hold the true difference?

    python benchmarks/interval_coverage.py REFERENCE_RUN RUN...

The runs' users stand for a whole population, whose differences are then known. Samples of
several sizes are drawn from it with replacement, and compared as `compare` would.
"""

from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
import typer

from edge_rec.evaluation.runs.folder import Run, read_run
from edge_rec.report.stats.paired import run_difference, z_for


def sample_of(run: Run, drawn: list[str]) -> Run:
    sample = replace(run, lines={str(n): run.lines[case] for n, case in enumerate(drawn)})
    vars(sample)["gains"] = {str(n): run.gains[case] for n, case in enumerate(drawn)}
    return sample


def main(folders: list[Path], trials: int = 1000) -> None:
    runs = [read_run(folder, brief=True) for folder in folders]
    cases, rows = list(runs[0].lines), len(runs) - 1
    truths = [fmean(run.gains[c] - runs[0].gains[c] for c in cases) for run in runs[1:]]
    rng = np.random.default_rng(0)
    print(f"{trials} samples of each size, {rows} rows against the first")
    print("users   one row alone (lowest to highest)   all rows together")
    for users in (200, 500, 1000):
        held = np.zeros((2, trials, rows), bool)
        for trial in range(trials):
            drawn = [cases[number] for number in rng.integers(len(cases), size=users)]
            reference, *others = (sample_of(run, drawn) for run in runs)
            for row, (other, truth) in enumerate(zip(others, truths, strict=True)):
                found = run_difference(reference, other, 1)
                assert found
                reach = (found.high - found.low) / 2 * np.array([1, z_for(rows) / z_for(1)])
                held[:, trial, row] = abs(found.mean - truth) <= reach
        alone, together = held[0].mean(axis=0), held[1].all(axis=1).mean()
        print(f"{users:5}   {alone.min():16.1%} to {alone.max():6.1%}   {together:24.1%}")


if __name__ == "__main__":
    typer.run(main)
