"""How do the time and memory of `prepare` grow with a log's rows?

    python benchmarks/prepare_scale.py out/scale --rows 1250000 --rows 5000000

The logs are synthetic: ids as long as Amazon's, 10 rows a user, and a long tail of items.
"""

import json
import shutil
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from measuring import measure

FORMS: dict[str, tuple[str, Callable[[str, str, int], str]]] = {
    "csv": ("user_id,item_id,rating,timestamp\n", lambda u, i, t: f"{u},{i},5.0,{t}000\n"),
    "csv-dates": (
        "customer;product;date\n",
        lambda u, i, t: f"{u};{i};{datetime.fromtimestamp(t, UTC):%d.%m.%Y %H:%M:%S}\n",
    ),
    "csv-iso": (
        "customer,product,date\n",
        lambda u, i, t: f"{u},{i},{datetime.fromtimestamp(t, UTC):%Y-%m-%dT%H:%M:%SZ}\n",
    ),
    "jsonl": ("", lambda u, i, t: json.dumps({"user": u, "item": i, "timestamp": t}) + "\n"),
}


def write_log(path: Path, rows: int, form: str) -> None:
    header, line = FORMS[form]
    rng = np.random.default_rng(0)
    users, items = rng.integers(rows // 10, size=rows), rng.random(rows) ** 3 * (rows // 25)
    times = rng.integers(1_400_000_000, 1_700_000_000, size=rows)
    with path.open("w") as file:
        file.write(header)
        for user, item, time in zip(users.tolist(), items.tolist(), times.tolist(), strict=True):
            file.write(line(f"A{user:027}", f"B{int(item):09}", time))


def main(scratch: Path, rows: Annotated[list[int], typer.Option()], form: str = "csv") -> None:
    scratch.mkdir(parents=True)
    for count in rows:
        write_log(scratch / "log", count, form)
        result, seconds, peak = measure("prepare", scratch / "log", "--out", scratch / "data")
        kept = result["interactions"]
        print(f"{form}: {count:,} rows, {kept:,} kept, {seconds:.1f} s, {peak / 1e9:.2f} GB")
    shutil.rmtree(scratch)


if __name__ == "__main__":
    typer.run(main)
