"""Gather the facts that `doctor` reports."""

import importlib.util
import struct
from typing import Any, get_args

from edge_rec import __version__
from edge_rec.core import machine
from edge_rec.core.errors import UserError
from edge_rec.core.power import has_power_sensor
from edge_rec.core.sensors import read_sensors
from edge_rec.doctor.advice import findings
from edge_rec.doctor.self_test import self_test
from edge_rec.runtime.bindings.ggml import cpu_features
from edge_rec.runtime.bindings.llama import llama
from edge_rec.runtime.options import EngineName

_EXTRAS = {"build": "torch", "cluster": "distributed"}


def examine() -> dict[str, Any]:
    sensors, (memory, free) = read_sensors(), machine.memory_bytes()
    facts: dict[str, Any] = {
        "edge_rec": __version__,
        **machine.describe(),
        "bits": 8 * struct.calcsize("P"),
        "rosetta": machine.under_rosetta(),
        "threads": machine.default_threads(),
        "memory_bytes": memory,
        "free_bytes": free,
        "celsius": sensors.celsius,
        "firmware": sensors.firmware,
        "power_sensor": has_power_sensor(),
        "cpu_flags": sorted(machine.cpu_flags()),
        "extras": [extra for extra, module in _EXTRAS.items() if importlib.util.find_spec(module)],
        **_build(),
    }
    found = [finding._asdict() for finding in findings(facts)]
    return facts | {"findings": found, "ok": not any(finding["fatal"] for finding in found)}


def _build() -> dict[str, Any]:
    facts: dict[str, Any] = {"cpu_features": [], "gpu": None}
    facts["llama_cpp_python"] = machine.version_of("llama-cpp-python")
    try:
        facts |= {"cpu_features": cpu_features(), "gpu": llama().llama_supports_gpu_offload()}
    except UserError as error:
        return facts | {"build_fault": str(error), "self_test": {}}
    tests = {engine: self_test(engine) for engine in get_args(EngineName)}
    return facts | {"build_fault": None, "self_test": tests}
