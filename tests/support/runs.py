"""Run folders with outcomes chosen by hand, for tests of what reports make of them."""

import json
from pathlib import Path

from edge_rec.evaluation.options import EvalProtocol
from edge_rec.evaluation.runs.folder import summarise, write_run
from edge_rec.evaluation.runs.records import KEY_GROUPS
from edge_rec.evaluation.runs.totals import RunTotals

RUNS = Path(__file__).parents[1] / "release/d2c3424/runs"
TOP = [str(item) for item in range(1, 11)]


def ranks(users, hits, start=0):
    """Users `start` to `start + hits` have their target first. The others miss."""
    return [1 if start <= user < start + hits else 99 for user in range(users)]


def _recorded(name):
    """What `eval` says of the model and the machine, from a real run."""
    summary = json.loads((RUNS / name / "summary.json").read_text())
    return {key: summary[key] for group in KEY_GROUPS for key in group & summary.keys()}


def file_facts(name, megabytes, p95=5.0, quant="f16", keep=None, cpu="Workstation", engine="ggml"):
    compression = {"method": "od-llm", "keep": keep, "calibration": 256, "rank_multiple": 32}
    provenance = _recorded("factored")["provenance"] | {"quant": quant, "sequences": None}
    provenance["compression"] = provenance["compression"] | compression if keep else None
    return _recorded("factored") | {
        "model": f"{name}.gguf",
        "model_sha256": name,
        "file_bytes": int(megabytes * 1e6),
        "peak_rss_bytes": int((50 + megabytes) * 1e6),
        "latency_ms": {"p50": p95 / 2, "p95": p95, "p99": p95},
        "engine": engine,
        "threads": 2,
        "machine": {"cpu": cpu},
        "provenance": {key: value for key, value in provenance.items() if value},
    }


BASELINE = _recorded("markov")


def write(folder, dataset, places, facts=None, line=None, **protocol):
    """User n's target is at the n-th of `places` in the list TOP. Past 10 is a miss."""
    lines = [
        {"user": str(user), "target": str(place), "items": TOP, **(line(user) if line else {})}
        for user, place in enumerate(places)
    ]
    folder.mkdir(parents=True)
    totals = RunTotals({})
    for each in lines:
        totals.add(each)
    summary = summarise(folder.name, dataset, EvalProtocol(**protocol).as_stored(), totals)
    if not facts:  # As `score` would leave it.
        summary.pop("latency_ms", None)
    write_run(folder, summary | (facts or {}), lines)
    return folder
