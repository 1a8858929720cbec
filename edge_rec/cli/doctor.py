from typing import Annotated, Any

from rich.console import Group, RenderableType
from rich.table import Table
from typer import Exit, Option

from edge_rec.cli.options import Json
from edge_rec.cli.terminal import plain, show
from edge_rec.core.text import amount_of_bytes


def command(
    on: Annotated[
        str | None,
        Option(metavar="HOST", help="Install edge-rec on this device by ssh, and check it there."),
    ] = None,
    json: Json = False,
) -> None:
    """Check this machine, or a device, and both engines. Exits with 2 if models cannot run."""
    from edge_rec.doctor.examine import examine
    from edge_rec.remote.device import Device

    if on is None:
        facts = examine()
    else:
        (device := Device(on)).install()
        facts = device.examine()
    show(facts, json, lambda _: _view(facts))
    if not facts["ok"]:
        raise Exit(2)


def _view(facts: dict[str, Any]) -> RenderableType:
    memory, free = amount_of_bytes(facts["memory_bytes"]), amount_of_bytes(facts["free_bytes"])
    celsius, firmware = facts["celsius"], facts["firmware"]
    rows = {"host": facts["host"]} if "host" in facts else {}
    rows |= {
        "machine": f"{facts['cpu']}, {facts['threads']} threads, {memory} ({free} free)",
        "system": f"{facts['system']}, {facts['bits']}-bit Python {facts['python']}",
        "edge-rec": f"{facts['edge_rec']}, extras: {', '.join(facts['extras']) or 'none'}",
        "llama-cpp-python": facts["llama_cpp_python"] or "unavailable",
        "its kernels": " ".join(facts["cpu_features"]) or "unavailable",
        "GPU": {True: "for --gpu-layers", False: "none", None: "unavailable"}[facts["gpu"]],
        "temperature": "unavailable" if celsius is None else f"{celsius:.0f} °C",
        "throttling bits": "unavailable" if firmware is None else hex(firmware),
        "energy": "can be measured" if facts["power_sensor"] else "unavailable",
    }
    for engine, result in facts["self_test"].items():
        errors = ", ".join(f"{quant} {error:.1g}" for quant, error in result["errors"].items())
        outcome = "failed" if result["fault"] else "passed"
        rows[f"{engine} engine"] = f"{outcome} (largest errors: {errors})" if errors else outcome
    grid = Table.grid(padding=(0, 2))
    for name, value in rows.items():
        grid.add_row(plain(name, "bold"), plain(value))
    shown: list[RenderableType] = [grid]
    for finding in facts["findings"]:
        style = "red" if finding["fatal"] else "yellow"
        shown += [plain(f"\n{finding['problem']}", style), plain(finding["remedy"])]
    return Group(*shown, *([] if facts["findings"] else [plain("\nNo problems found.", "green")]))
