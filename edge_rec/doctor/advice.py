"""Say what is wrong with a machine or a build, and what to do about it."""

from typing import Any, NamedTuple

from edge_rec.core.sensors import SINCE_BOOT, THROTTLED, UNDER_VOLTAGE
from edge_rec.runtime.bindings.ggml import REBUILD, REINSTALL


class Finding(NamedTuple):
    problem: str
    remedy: str
    fatal: bool = False
    """Whether it stops models from running, or from running right."""


# By Linux's name for what the CPU has: ggml's name for using it, and how to build with it.
_FAST_KERNELS = {
    "asimddp": (
        "DOTPROD",
        "dot-product",
        'CMAKE_ARGS="-DGGML_NATIVE=OFF -DGGML_CPU_ARM_ARCH=armv8.2-a+dotprod+fp16" ',
    ),
    "avx2": ("AVX2", "AVX2", ""),
}


def findings(facts: dict[str, Any]) -> list[Finding]:
    return [*_system_findings(facts), *_build_findings(facts), *_board_findings(facts["firmware"])]


def _system_findings(facts: dict[str, Any]) -> list[Finding]:
    found = []
    if facts["bits"] < 64:
        problem = (
            "This Python is 32-bit, so it has no fast kernels, and no room for a model over 2 GB."
        )
        found.append(Finding(problem, "Install a 64-bit system, such as Raspberry Pi OS (64-bit)."))
    if facts["rosetta"]:
        problem = (
            "This Python is for x86, and runs emulated on Apple Silicon, several times slower."
        )
        remedy = "Install an arm64 Python, and edge-rec in a new virtual environment made by it."
        found.append(Finding(problem, remedy))
    return found


def _build_findings(facts: dict[str, Any]) -> list[Finding]:
    if facts["build_fault"]:
        return [Finding(facts["build_fault"].removesuffix(REBUILD).strip(), REBUILD, fatal=True)]
    found = [
        Finding(
            f"This CPU has {words} instructions, and this build of llama-cpp-python does not use "
            "them. Quantized models run several times slower than they could.",
            f"Build it again on this machine:\n{settings}{REINSTALL}",
        )
        for flag, (feature, words, settings) in _FAST_KERNELS.items()
        if flag in facts["cpu_flags"] and feature not in facts["cpu_features"]
    ]
    for engine, result in facts["self_test"].items():
        if fault := result["fault"]:
            found.append(Finding(f"The {engine} engine failed its test: {fault}.", REBUILD, True))
    return found


def _board_findings(firmware: int | None) -> list[Finding]:
    bits, found = firmware | firmware >> SINCE_BOOT if firmware else 0, []
    if bits & UNDER_VOLTAGE:
        problem = "The supply's voltage has been too low since the boot, which slows the CPU."
        found.append(Finding(problem, "Use the board's own power supply, and a short cable."))
    elif bits & THROTTLED:
        problem = "The CPU has been throttled since the boot."
        found.append(Finding(problem, "Fit a fan or heatsink."))
    return found
