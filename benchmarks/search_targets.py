"""What does the search retain under a budget that is a share of a dense file's size or latency?

    python benchmarks/search_targets.py CHECKPOINT DATA out/search --size 0.45 --minutes 10
    python benchmarks/search_targets.py CHECKPOINT DATA out/search --latency 0.125 --users 5000

The size is a share of the q8_0 file's, and the latency a share of the q4_0 file's p95.
"""

from pathlib import Path

import typer
from measuring import measure


def main(
    checkpoint: str,
    data: str,
    out: Path,
    size: float = 0,
    latency: float = 0,
    minutes: float = 30,
    users: int = 10**9,
) -> None:
    dense = out / f"dense-{'q8_0' if size else 'q4_0'}.gguf"
    made, _, _ = measure(
        "convert", checkpoint, "--data", data, "--quant", dense.stem[6:], "--out", dense
    )
    budget = "--max-size", size * made["file_bytes"]
    if latency:
        flags = "--data", data, "--split", "valid", "--users", 300, "--engine", "ggml"
        timed, _, _ = measure("eval", dense, *flags, "--out", out / dense.stem)
        budget = "--max-latency", latency * timed["latency_ms"]["p95"]
    result, _, _ = measure(
        "run",
        checkpoint,
        "--data",
        data,
        *budget,
        "--minutes",
        minutes,
        "--users",
        users,
        "--out",
        out,
    )
    print(*budget, f"after {result['search']['seconds'] / 60:.1f} min:", result["verdict"]["text"])
    for row in (row for row in result["runs"][1:] if row["file_bytes"]):
        low, high = (1 + bound / row["reference_mean"] for bound in row["delta_ci"])
        print(
            f"{row['name']}: {row['file_bytes']:,} bytes, p95 {row['latency_ms']['p95']:.2f} ms, "
            f"retains {1 + row['delta'] / row['reference_mean']:.1%} ({low:.1%} to {high:.1%})"
        )


if __name__ == "__main__":
    typer.run(main)
