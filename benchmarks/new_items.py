"""Measure what new items gain and old ones lose when `update` adds items that a model never saw.

    python benchmarks/new_items.py games out/new-items --exposure 0.5

5% of the items are hidden from training. The default exposure is always measured.
"""

import json
import random
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import typer
from measuring import measure

from edge_rec.data.lcrec import write_copy
from edge_rec.data.sources import load_dataset
from edge_rec.evaluation.runs.folder import read_run


def main(
    data: str,
    folder: Path,
    exposure: list[float] | None = None,
    split: str = "test",
    minutes: float = 15,
    users: int = 10**9,
) -> None:
    whole = load_dataset(data).with_texts()
    titled = [item for item in whole.items if whole.titles.get(item)]
    hidden = set(random.Random(0).sample(titled, len(whole.items) // 20))
    if not (old := folder / "old.gguf").exists():
        # A hidden target becomes the item before it, so that no other target moves into training.
        sequences = {
            user: (*kept, *(kept[-1] if item in hidden else item for item in items[-2:]))
            for user, items in whole.sequences.items()
            if (kept := [item for item in items[:-2] if item not in hidden])
        }
        titles = {item: title for item, title in whole.titles.items() if item not in hidden}
        codes = {item: code for item, code in whole.codes.items() if item not in hidden}
        (folder / "data").mkdir(parents=True, exist_ok=True)
        write_copy(
            replace(whole, sequences=sequences, titles=titles, descriptions={}, codes=codes),
            folder / "data",
        )
        flags = "--data", folder / "data", "--item-format", "atomic"
        measure("train", *flags, "--minutes", minutes, "--out", folder / "model")
        measure("convert", folder / "model", *flags, "--quant", "q8_0", "--out", old)
    (items := folder / "new.json").write_text(
        json.dumps({i: {"title": whole.titles[i]} for i in sorted(hidden)})
    )

    def quality(path: Path) -> tuple[float, float]:
        """Return the NDCG@10 of the old targets, and of the new ones."""
        flags = (
            "--data",
            data,
            "--split",
            split,
            "--users",
            users,
            "--engine",
            "ggml",
            "--batch",
            16,
        )
        measure("eval", path, *flags, "--out", out := folder / f"{path.stem}-{split}")
        run = read_run(out, brief=True)
        means = (
            fmean(g for u, g in run.gains.items() if (run.lines[u]["target"] in hidden) == new)
            for new in (False, True)
        )
        return next(means), next(means)

    before, _ = quality(old)
    print(f"Before, old targets: NDCG@10 {before:.4f}")
    for value in [None, *(exposure or [])]:
        new, given = folder / f"new-{value}.gguf", () if value is None else ("--exposure", value)
        result, seconds, _ = measure("update", old, "--items", items, *given, "--out", new)
        left, added = quality(new)
        print(
            f"Exposure {result['exposure']}, in {seconds:.0f} s: old targets {left:.4f} "
            f"({left / before:.1%} of before), "
            f"new targets {added:.4f} ({added / left:.0%} of the old ones')"
        )


if __name__ == "__main__":
    typer.run(main)
