"""`demo`: the built-in study, and one customer's recommendations from its smallest file."""

from pathlib import Path
from typing import Any

from edge_rec.data.sources import load_dataset
from edge_rec.data.split import case_of
from edge_rec.evaluate.runs import read_run
from edge_rec.study.run import run_study

_STUDY = Path(__file__).parent / "demo" / "study.toml"


def run_demo(out: Path) -> dict[str, Any]:
    comparison = run_study(_STUDY, out)
    files = (row for row in comparison["runs"] if row["file_bytes"])
    smallest = min(files, key=lambda row: row["file_bytes"])
    line = next(iter(read_run(out / "runs" / smallest["name"]).lines.values()))
    shop = load_dataset("shop", base=_STUDY.parent)
    history = case_of(shop, line["user"], "test").history
    example = {
        "file": str(out / "gguf" / smallest["model"]),
        "user": line["user"],
        "history": [{"id": item, "title": shop.titles[item]} for item in history],
        "target": line["target"],
        "items": [
            {"id": item, "title": shop.titles[item], "score": score}
            for item, score in zip(line["items"], line["scores"], strict=True)
        ],
    }
    return comparison | {"example": example}
