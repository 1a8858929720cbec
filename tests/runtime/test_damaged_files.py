import importlib.util
import os
import platform
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from gguf import GGUFReader

from tests.support.models import to_gguf
from tests.support.processes import start


@pytest.mark.parametrize("command", ["recommend", "eval"])
@pytest.mark.parametrize("share", [0, 0.00001, 0.005, 0.9])
def test_a_cut_file_is_named(cli, titles_gguf, data, tmp_path, command, share):
    whole, cut = titles_gguf.read_bytes(), tmp_path / "cut.gguf"
    cut.write_bytes(whole[: int(share * len(whole))])
    rest = ["1"] if command == "recommend" else ["--data", data, "--out", tmp_path / "run"]
    assert cli(command, cut, *rest).refused(cut)
    assert list(tmp_path.iterdir()) == [cut]


def edited(path, folder):
    (folder / "m.gguf").write_bytes(path.read_bytes())
    return GGUFReader(folder / "m.gguf", "r+")


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("llama.block_count", 3, "lacks the tensor blk.2"),
        ("llama.block_count", 1, "does not know"),
        ("llama.feed_forward_length", 64, "has the shape"),
        ("llama.attention.head_count_kv", 0, "head_count_kv is 0"),
        ("edge_rec.format_version", 5, "Upgrade edge-rec"),
        ("edge_rec.catalog.path_tokens", 7, "cannot be unpacked"),
    ],
)
def test_a_wrong_value_is_caught_before_ggml_aborts(
    cli, factored_gguf, tmp_path, key, value, cause
):
    edited(factored_gguf, tmp_path).fields[key].parts[-1][0] = value
    assert cli("recommend", tmp_path / "m.gguf", "1").refused(cause)


def test_a_token_that_the_model_lacks_is_caught_in_a_file_of_version_1(cli, tmp_path):
    released = Path(__file__).parents[1] / "release/d2c3424/gguf/factored.gguf"
    edited(released, tmp_path).fields["edge_rec.catalog.path_tokens"].parts[-1][0] = 10**6
    assert cli("recommend", tmp_path / "m.gguf", "1").refused("catalogue's tokens")


def test_weights_that_are_not_numbers_give_no_figures(cli, factored_gguf, data, tmp_path):
    file = edited(factored_gguf, tmp_path)
    file.tensors[-1].data[:] = np.nan
    file.fields["edge_rec.checksum"].parts[-1][:] = ord("-")  # As in a file without one.
    outcome = cli("eval", tmp_path / "m.gguf", "--data", data, "--out", tmp_path / "run")
    assert outcome.refused("not finite")
    assert not (tmp_path / "run").exists()


@pytest.mark.skipif(platform.system() != "Linux", reason="builds a Linux shared library")
def test_a_build_for_another_cpu_is_named_and_spares_the_other_commands(
    titles_gguf, data, tmp_path
):
    source = "#include <signal.h>\nvoid ggml_backend_cpu_init(void) { raise(SIGILL); }"
    for library in ("libggml-base.so", "libggml-cpu.so"):
        build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / library]
        subprocess.run(build, input=source, text=True, check=True)

    def run(*arguments):
        environment = os.environ | {"LLAMA_CPP_LIB_PATH": str(tmp_path)}
        command = [sys.executable, "-m", "edge_rec", *map(str, arguments)]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    refused = run("recommend", titles_gguf, "1")
    assert refused.returncode == 2
    assert "another CPU" in refused.stderr and "pip install" in refused.stderr
    assert run("eval", "popularity", "--data", data, "--out", tmp_path / "run").returncode == 0
    assert run("score", tmp_path / "run/users.jsonl", "--data", data).returncode == 0
    assert run("compare", tmp_path / "run").returncode == run("--help").returncode == 0
    examined = run("doctor")
    assert examined.returncode == 2 and "another CPU" in examined.stdout


def test_bindings_that_fail_to_import_are_named(titles_gguf, tmp_path):
    libraries = Path(importlib.util.find_spec("llama_cpp").origin).parent / "lib"
    (tmp_path / "llama_cpp.py").write_text("raise RuntimeError('no shared library')")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "LLAMA_CPP_LIB_PATH": str(libraries)}
    for arguments in (["recommend", titles_gguf, "1", "--engine", "llama"], ["doctor"]):
        process = start(*arguments, env=environment)
        said = "".join(process.communicate())
        assert process.returncode == 2 and "no shared library" in said and "pip install" in said


def test_seeded_damage_never_crashes_or_hangs(dense, factored, dataset, data, tmp_path):
    files = [
        to_gguf(folder, dataset, tmp_path / f"{folder.name}.gguf", "q4_0")
        for folder in (dense, factored)
    ]
    root = Path(__file__).parents[2]
    process = start(data, 150, *files, module="tests.support.fuzz", cwd=root)
    report, _ = process.communicate()
    outcomes = Counter(line.split()[0] for line in report.splitlines())
    assert set(outcomes) == {"0", "2"} and outcomes.total() == 150, report
