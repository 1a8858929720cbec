"""What a command writes, and what it must leave alone."""

import os
import resource
import shutil
import signal
from contextvars import Context

import pytest

from edge_rec.core.locking import reserved
from edge_rec.core.writing import new_file
from tests.support.processes import start, wait_for


@pytest.fixture
def run(cli, data, tmp_path):
    assert cli("eval", "markov", "--data", data, "--out", tmp_path / "run").status == 0
    return tmp_path / "run"


@pytest.mark.parametrize(
    "command",
    [
        "index D --out D/Tiny.inter.json",
        "index D --out link",
        "convert CK --data D --out CK/model.safetensors",
        "convert CK --data D --out CK/tokenizer.json",
        "convert CK --data D --out D/Tiny.index.json",
        "compress CK --data D --out CK",
        "compare run --csv run/users.jsonl",
        "score run/users.jsonl --data D --out run",
    ],
)
def test_no_command_overwrites_its_input(cli, data, dense, run, tmp_path, monkeypatch, command):
    shutil.copytree(data, tmp_path / "D")
    shutil.copytree(dense, tmp_path / "CK")
    (tmp_path / "link").symlink_to("D/Tiny.item.json")
    monkeypatch.chdir(tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    assert cli(*command.split()).refused()
    assert {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()} == before


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(
    "command",
    [
        "prepare LOG --out",
        "index DATA --out",
        "train --data DATA --out",
        "compress MODEL --data DATA --out",
        "convert MODEL --data DATA --rounding learned --quant q4_0 --out",
        "convert FILE --data DATA --out",
        "update FILE --withdraw LOG --out",
        "eval markov --data DATA --out",
        "score LOG --data DATA --out",
        "compare RUN --csv",
        "run MODEL --data DATA --out",
        "run MODEL --data DATA --out RUN --pack",
        "demo --out",
    ],
)
def test_a_second_writer_of_an_output_is_refused(
    cli, data, dense, titles_gguf, tmp_path, command, exists
):
    (log := tmp_path / "log.csv").write_text("user,item\n1,2\n")
    given = {"LOG": log, "DATA": data, "MODEL": dense, "FILE": titles_gguf, "RUN": tmp_path / "run"}
    out = tmp_path / "new/out"
    if exists:
        out.mkdir(parents=True)
    before = set(tmp_path.rglob("*"))
    with reserved(out):  # Another process or thread has a context of its own.
        second = Context().run(cli, *(given.get(word, word) for word in command.split()), out)
    assert second.refused("Another edge-rec is writing", out)
    assert set(tmp_path.rglob("*")) == before


def test_a_pipe_is_written_to(cli, run, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), encoding="utf-8-sig") as reader:
        assert cli("compare", run, "--csv", pipe).status == 0
        assert pipe.is_fifo() and reader.read().startswith("run,model,")


def test_stdout_is_written_to_when_it_is_a_file(run, tmp_path):
    with (tmp_path / "said").open("w") as said:
        assert start("compare", run, "--csv", "/dev/stdout", stdout=said).wait() == 0
    said = (tmp_path / "said").read_text("utf-8-sig")
    assert "run,model," in said and said.count("NDCG@10") > 1


def test_a_full_disk_is_named_with_the_output(titles_gguf, data, tmp_path):
    def limited():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))

    out = tmp_path / "m.gguf"
    process = start("convert", titles_gguf, "--data", data, "--out", out, preexec_fn=limited)
    assert f"Cannot write {out}: the disk is full" in process.communicate()[1]
    assert process.returncode == 2 and not list(tmp_path.iterdir())


def test_a_killed_writers_draft_is_removed_and_a_living_ones_is_not(tmp_path):
    out = tmp_path / "m.gguf"
    if not (child := os.fork()):
        with new_file(out) as draft:
            draft.write_text("half")
            signal.pause()
    try:
        [draft] = wait_for(lambda: list(tmp_path.glob(".*.partial/new")))
        with new_file(out) as other:
            other.write_text("whole")
        assert draft.exists()
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    with new_file(out) as other:
        other.write_text("whole")
    assert list(tmp_path.iterdir()) == [out]
