import os
import platform
import subprocess
import sys

import numpy as np
import pytest
from gguf import GGUFReader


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
        ("edge_rec.format_version", 2, "Upgrade edge-rec"),
        ("edge_rec.catalog.path_tokens", 10**6, "catalogue's tokens"),
    ],
)
def test_a_wrong_value_is_caught_before_ggml_aborts(
    cli, factored_gguf, tmp_path, key, value, cause
):
    edited(factored_gguf, tmp_path).fields[key].parts[-1][0] = value
    assert cli("recommend", tmp_path / "m.gguf", "1").refused(cause)


def test_weights_that_are_not_numbers_give_no_figures(cli, factored_gguf, data, tmp_path):
    edited(factored_gguf, tmp_path).tensors[-1].data[3] = np.nan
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
    assert run("compare", tmp_path / "run").returncode == 0
