"""`demo`: the built-in study, and one customer's recommendations from its smallest file."""

from pathlib import Path
from typing import Any

from edge_rec.report.compare import Comparison

STUDY = Path(__file__).parent / "demo" / "study.toml"


def example_of(comparison: Comparison, out: Path) -> dict[str, Any]:
    files = (entry for entry in comparison.entries if entry.is_file)
    smallest = min(files, key=lambda entry: entry.file_bytes)
    line = next(iter(smallest.run.lines.values()))
    return {
        "file": str(out / "gguf" / smallest.row["model"]),
        "user": line["user"],
        "history": [{"id": item, "title": line["titles"][item]} for item in line["recent"]],
        "target": line["target"],
        "items": [
            {"id": item, "title": line["titles"][str(item)], "score": score}
            for item, score in zip(line["items"], line["scores"], strict=True)
        ],
    }
