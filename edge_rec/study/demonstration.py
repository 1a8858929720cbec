"""`demo` runs a built-in study, and shows one customer's list from the file to ship."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from edge_rec.report.compare import Comparison
from edge_rec.runtime.recommender import Recommender
from edge_rec.study.study_file import Study, read_study


def demo_study() -> Study:
    """Return the demo's study, whose budget judges the usual variants and starts no search."""
    return replace(read_study(Path(__file__).parent / "demo" / "study.toml"), searches=False)


def example_of(comparison: Comparison, out: Path) -> dict[str, Any]:
    [choice] = comparison.verdict["best"]
    line, path = next(iter(comparison.entries[0].run.lines.values())), out / "gguf" / choice["file"]
    with Recommender(path, engine="ggml") as recommender:
        items = recommender.recommend(line["recent"], exclude_seen=True)
    return {
        "file": str(path),
        "user": line["user"],
        "history": [{"id": item, "title": line["titles"][item]} for item in line["recent"]],
        "target": line["target"],
        "items": [*map(asdict, items)],
    }
