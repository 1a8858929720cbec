"""The device half, in a virtual environment that holds the base dependencies and nothing else."""

import json
import subprocess
import tomllib
from pathlib import Path

import pytest

from tests.support.sshd import linked_venv

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def device(tmp_path_factory):
    home = tmp_path_factory.mktemp("device")
    base = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    packages = linked_venv(home, base)
    (packages / "edge_rec").symlink_to(ROOT / "edge_rec")

    def run(*arguments):
        command = [home / "bin" / "python", "-I", *map(str, arguments)]
        return subprocess.run(command, cwd=home, capture_output=True, text=True)

    assert "ModuleNotFoundError" in run("-c", "import torch").stderr
    return lambda *arguments: run("-m", "edge_rec", *arguments)


def test_the_device_commands_work_without_torch(device, titles_gguf, factored_gguf, data, tmp_path):
    def result(*arguments):
        done = device(*arguments, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    flags = (
        "--data",
        data,
        "--users",
        4,
    )
    dense = result("eval", titles_gguf, *flags, "--out", tmp_path / "a")
    factored = result("eval", factored_gguf, *flags, "--out", tmp_path / "b")
    assert (dense["engine"], factored["engine"]) == ("ggml", "ggml")
    assert result("score", tmp_path / "a" / "users.jsonl", *flags)["metrics"] == dense["metrics"]
    assert len(result("compare", tmp_path / "a", tmp_path / "b")["runs"][1]["delta_ci"]) == 2
    result("compare", tmp_path / "a", "--html", tmp_path / "report.html")
    assert "<svg" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert len(result("recommend", factored_gguf, "1", "2")["items"]) == 10
    smaller = result("convert", titles_gguf, "--data", data, "--out", tmp_path / "f16.gguf")
    assert smaller["weight_bytes"] < 0.51 * dense["weight_bytes"]


def test_a_pack_is_evaluated_and_timed_without_torch(device, cli, dense, data, tmp_path):
    (tmp_path / "v.toml").write_text("[[variant]]")
    top = f'data = "{data}"\nvariants = "v.toml"\nrounds = 6\nbaselines = []'
    (tmp_path / "s.toml").write_text(f'{top}\n[model]\ncheckpoint = "{dense}"')
    cli("run", tmp_path / "s.toml", "--out", tmp_path / "built", "--pack", tmp_path / "pack")
    done = device("run", tmp_path / "pack", "--users", 3, "--out", tmp_path / "runs", "--json")
    assert "latency_ratio" in json.loads(done.stdout)["runs"][1]
    assert "extras: none" in device("doctor").stdout
    done = device("eval", "markov", "--data", data, "--scheduler", "x", "--out", tmp_path / "r")
    assert done.returncode == 2 and "edge-rec[cluster]" in done.stderr


@pytest.mark.parametrize(
    "arguments", ["train --data shop", "compress c --data shop", "convert c --data shop", "demo"]
)
def test_the_workstation_commands_name_the_extra(device, arguments):
    done = device(*arguments.split(), "--out", "out")
    assert done.returncode == 2
    assert "edge-rec[build]" in done.stderr and "Traceback" not in done.stderr
