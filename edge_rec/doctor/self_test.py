"""Check that each engine computes what numpy does, in a process of its own that may crash."""

import json
import signal
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from edge_rec.core.errors import UserError
from edge_rec.doctor.reference import VOCABULARY, log_probabilities, write_model
from edge_rec.runtime.engines import open_engine
from edge_rec.runtime.engines.base import START, Capacity, chain
from edge_rec.runtime.files.gguf_file import read_gguf
from edge_rec.runtime.options import EngineName, ServingOptions

TOLERANCES = {"f32": 1e-4, "f16": 0.02, "q8_0": 0.15, "q4_0": 0.15}
"""The largest error allowed in a log-probability. Quantized kernels round the activations too."""
_PROMPT, _BRANCHES = list(range(5, 24)), [3, 40, 77, 90, 12]
_SECONDS = 600


def self_test(engine: EngineName) -> dict[str, Any]:
    """Return an engine's largest `errors` by type, and its `fault`, which is None if it passed."""
    code = f"import {__name__} as test; test.main({engine!r})"
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", code], capture_output=True, text=True, timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        return {"errors": {}, "fault": "it hangs"}
    if done.returncode < 0:
        return {"errors": {}, "fault": f"it died of {signal.Signals(-done.returncode).name}"}
    if done.returncode:
        return {"errors": {}, "fault": " ".join(done.stderr.split()[-40:])}
    errors = json.loads(done.stdout)
    wrong = [quant for quant, error in errors.items() if not error <= TOLERANCES[quant]]
    fault = f"its scores are wrong at {', '.join(wrong)}" if wrong else None
    return {"errors": errors, "fault": fault}


def largest_error(name: EngineName, quant: str, folder: Path) -> float:
    """Return the largest error over a prompt and over branches from it, as in a search."""
    weights = write_model(path := folder / f"{quant}.gguf", quant)
    expected = [*log_probabilities(weights, _PROMPT)]
    expected += [log_probabilities(weights, [*_PROMPT, token])[-1] for token in _BRANCHES]
    steps = (_PROMPT, chain(len(_PROMPT), START)), (_BRANCHES, [len(_PROMPT) - 1] * len(_BRANCHES))
    serving = ServingOptions(engine=name)
    found = []
    with closing(open_engine(read_gguf(path), Capacity(64, 8), serving)) as engine:
        for tokens, parents in steps:
            every = np.tile(np.arange(VOCABULARY), len(tokens))
            found.append(engine.extend(tokens, parents, np.full(len(tokens), VOCABULARY), every))
    return float(np.abs(np.concatenate(found) - np.concatenate(expected)).max())


def main(engine: EngineName) -> None:
    try:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps({q: largest_error(engine, q, Path(folder)) for q in TOLERANCES}))
    except UserError as error:
        sys.exit(str(error))
