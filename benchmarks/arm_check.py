"""Does the device half give x86's scores on an emulated Pi 4, Pi 5 and CPU with i8mm?

    make arm
    python benchmarks/arm_check.py pi5    # some boards only, once scripts/arm.sh has built them

The model is a small one that writes titles, trained here on the synthetic shop. Its files are
dense and factored. Emulation says nothing of speed.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from gguf import GGUFReader

from edge_rec.evaluation.runs.folder import Run, read_run
from edge_rec.evaluation.runs.records import items_of
from edge_rec.report.stats.overlap import list_agreement

ARM = Path("out/arm")
STUDY = Path(__file__).with_name("arm.toml")
FEATURES = {"pi4": set(), "pi5": {"DOTPROD"}, "i8mm": {"DOTPROD", "MATMUL_INT8"}}
TOLERANCES = {"f16": 0.05, "q8_0": 0.2, "q4_0": 0.3}
"""Of an item's log-probability. Each CPU's kernels round in their own way."""
LEAST_OVERLAP, MOST_HELD = 0.85, 1.6
_LOAD = """
import os, sys, psutil, edge_rec
def used():
    with edge_rec.Recommender(sys.argv[1], engine="llama", threads=1) as loaded:
        loaded.recommend(["1"])
        return psutil.Process().memory_info().rss
used()  # The emulator translates the code, which takes memory too.
before = psutil.Process().memory_info().rss
print((used() - before) / os.path.getsize(sys.argv[1]))
"""


def edge_rec(python: object, *arguments: object) -> Any:
    command = [str(python), "-m", "edge_rec", *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return json.loads(done.stdout)


def runs_on(name: str, python: object) -> dict[str, Run]:
    shutil.rmtree(out := ARM / f"runs-{name}", ignore_errors=True)
    comparison = edge_rec(python, "run", ARM / "pack", "--threads", 1, "--out", out)
    if comparison["failed"]:
        raise SystemExit(f"On {name}: {comparison['failed']}")
    runs = {row["name"]: read_run(out / "runs" / row["name"]) for row in comparison["runs"]}
    return {name: run for name, run in runs.items() if "model_sha256" in run.summary}


def check_coverage(runs: dict[str, Run]) -> None:
    """Stop unless the files write titles, and hold factors as well as dense layers."""
    files = [GGUFReader(ARM / "pack" / run.summary["model"]) for run in runs.values()]
    factored = {any(tensor.name.endswith(".left") for tensor in file.tensors) for file in files}
    formats = {run.summary["prompt"]["item_format"] for run in runs.values()}
    if factored != {True, False} or formats != {"title"}:
        raise SystemExit(f"{STUDY} must give a dense and a factored file of a model of titles.")


def largest_difference(ours: Run, theirs: Run) -> float:
    differences = []
    for user, line in ours.lines.items():
        other = theirs.lines[user]
        scores = dict(zip(items_of(other), other["scores"], strict=True))
        pairs = zip(items_of(line), line["scores"], strict=True)
        differences += [score - scores[item] for item, score in pairs if item in scores]
        differences.append(line["target_score"] - other["target_score"])
    return max(map(abs, differences))


def held_share(python: object) -> float:
    """The memory that loading a file adds, over its size. Weights that are held twice give 2."""
    return float(subprocess.check_output([str(python), "-c", _LOAD, ARM / "wide.gguf"]))


def write_wide_model() -> None:
    """An untrained model of 25 MB, so that its weights outweigh all else that is loaded."""
    recipe = "layers = 6\nwidth = 512\nfeed_forward = 2048\nheads = 8\nminutes = 0.1"
    (ARM / "wide.toml").write_text(recipe)
    flags = "--data", "shop", "--item-format", "atomic"
    edge_rec(sys.executable, "train", *flags, "--recipe", ARM / "wide.toml", "--out", ARM / "wide")
    edge_rec(
        sys.executable,
        "convert",
        ARM / "wide",
        *flags,
        "--quant",
        "q8_0",
        "--out",
        ARM / "wide.gguf",
    )


def main() -> None:
    edge_rec(sys.executable, "run", STUDY, "--out", ARM / "study", "--pack", ARM / "pack")
    write_wide_model()
    native, faults = runs_on("x86", sys.executable), 0
    check_coverage(native)
    for board in sys.argv[1:] or FEATURES:
        python = (ARM / "root/usr/bin" / f"python-{board}").resolve()
        facts = edge_rec(python, "doctor")
        print(f"{board}, emulated: {facts['system']}, {' '.join(facts['cpu_features'])}")
        faults += FEATURES["i8mm"].intersection(facts["cpu_features"]) != FEATURES[board]
        for name, run in runs_on(board, python).items():
            apart = largest_difference(native[name], run)
            overlap = list_agreement(native[name], run)["overlap"]
            good = (
                apart <= TOLERANCES[run.summary["provenance"]["quant"]] and overlap >= LEAST_OVERLAP
            )
            faults += not good
            print(
                f"  {name:22} {run.summary['engine']:5}  overlap {overlap:4.0%}, "
                f"scores within {apart:.0e}: {'ok' if good else 'WRONG'}",
                flush=True,
            )
        share = held_share(python)
        faults += share > MOST_HELD
        print(f"  A q8_0 file on llama takes {share:.2f} of its size in memory.", flush=True)
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
