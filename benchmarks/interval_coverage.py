"""How often do the intervals of `compare` hold the true difference?

    python benchmarks/interval_coverage.py REFERENCE_RUN RUN...

The runs' users stand for a whole population, whose differences are then known. Samples of
several sizes are drawn from it with replacement, and compared as `compare` would.
"""

from pathlib import Path

import numpy as np
import typer

from edge_rec.evaluate.runs import read_run
from edge_rec.report.paired import difference


def main(folders: list[Path], trials: int = 2000) -> None:
    runs = [read_run(folder) for folder in folders]
    gains = np.array([[run.gains[user] for user in runs[0].lines] for run in runs])
    truths, rows = (gains[1:] - gains[0]).mean(axis=1), len(runs) - 1
    rng = np.random.default_rng(0)
    print(f"{trials} samples of each size, {rows} rows against the first")
    print("users   one row alone (lowest to highest)   all rows together")
    for users in (200, 1000, 5000, gains.shape[1]):
        held = np.zeros((2, trials, rows), bool)
        for trial in range(trials):
            reference, *others = gains[:, rng.integers(gains.shape[1], size=users)]
            for row, (other, truth) in enumerate(zip(others, truths, strict=True)):
                for kind, comparisons in enumerate((1, rows)):
                    found = difference(reference, other, comparisons)
                    held[kind, trial, row] = found.low <= truth <= found.high
        alone, together = held[0].mean(axis=0), held[1].all(axis=1).mean()
        print(f"{users:5}   {alone.min():16.1%} to {alone.max():6.1%}   {together:24.1%}")


if __name__ == "__main__":
    typer.run(main)
