"""What does a model lose in four weeks, and how much of it does each remedy win back?

    python benchmarks/catching_up.py orders.csv.gz out/catching-up

The log is UCI's Online Retail. Every row is tested on the first orders from the later date on.
"""

from pathlib import Path

import typer
from measuring import measure


def main(
    log: Path,
    folder: Path,
    earlier: str = "2011-10-04",
    later: str = "2011-11-01",
    minutes: float = 4,
) -> None:
    old, new = folder / "earlier", folder / "later"
    for data, date in ((old, earlier), (new, later)):
        measure("prepare", log, "--hold-out", date, "--keep-repeats", "--out", data)

    def trained(name: str, data: Path, *flags: object) -> float:
        _, seconds, _ = measure("train", "--data", data, *flags, "--out", folder / name)
        seconds += measure(
            "convert",
            folder / name,
            "--data",
            data,
            "--quant",
            "q8_0",
            "--out",
            folder / f"{name}.gguf",
        )[1]
        return seconds

    seconds = {"old": trained("old", old, "--minutes", minutes)}
    items = new / f"{new.name}.item.json"
    seconds["updated"] = measure(
        "update", folder / "old.gguf", "--items", items, "--out", folder / "updated.gguf"
    )[1]
    seconds["caught-up"] = trained(
        "caught-up", new, "--base", folder / "old", "--minutes", minutes / 4
    )
    seconds["anew"] = trained("anew", new, "--minutes", minutes)
    runs = [folder / "runs" / name for name in seconds]
    for run in runs:
        measure(
            "eval",
            folder / f"{run.name}.gguf",
            "--data",
            new,
            "--engine",
            "ggml",
            "--batch",
            16,
            "--out",
            run,
        )
    for row in measure("compare", *runs)[0]["runs"]:
        change = "{:+.4f} to {:+.4f}".format(*row["delta_ci"]) if "delta_ci" in row else ""
        print(
            f"{row['name']:10} NDCG@10 {row['metrics']['NDCG@10']:.4f} {change:20} "
            f"{seconds[row['name']]:4.0f} s",
            row.get("unknown_items", ""),
        )


if __name__ == "__main__":
    typer.run(main)
