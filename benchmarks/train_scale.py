"""Does `train` end on time for a large shop?

    python benchmarks/train_scale.py out/large --items 200000 --users 500000 --minutes 1

The dataset is synthetic: 5 to 12 items a user, from a long tail.
"""

from pathlib import Path

import numpy as np
import typer
from measuring import measure

from edge_rec.data.dataset import Dataset
from edge_rec.data.lcrec import write_copy


def main(scratch: Path, items: int = 200_000, users: int = 500_000, minutes: float = 1) -> None:
    if not (data := scratch / "data").exists():
        rng = np.random.default_rng(0)
        drawn = (rng.random((users, 12)) ** 2 * items).astype(int).tolist()
        sequences = {str(n): tuple(map(str, row[: 5 + n % 8])) for n, row in enumerate(drawn)}
        data.mkdir(parents=True)
        write_copy(Dataset("Large", sequences, synthetic=True), data)
    flags = ("--data", data, "--minutes", minutes, "--out", scratch / "model")
    result, seconds, peak = measure("train", *flags)
    epochs = f"{result['ranker']['epochs']:g} and {result['epochs']:g} epochs"
    print(f"{seconds:.0f} s, {peak / 1e9:.1f} GB, {epochs}")


if __name__ == "__main__":
    typer.run(main)
