import re
import subprocess
import sys
import time
from contextlib import contextmanager

from edge_rec.evaluation.runs.folder import read_run

PATIENCE = 240


def start(*arguments, module="edge_rec", **options):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    return subprocess.Popen(command, **options)


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return found


def wait_for_lines(run, count, process):
    def enough():
        assert process.poll() is None, process.communicate()
        file = run / "users.jsonl"
        return file.exists() and file.read_bytes().count(b"\n") >= count

    wait_for(enough)


def lists_of(run):
    """All of a run that must not depend on how it came about, in its order."""
    kept = ("user", "items", "scores", "target_score", "recent")
    return [[line.get(key) for key in kept] for line in read_run(run).lines.values()]


@contextmanager
def server(path, *flags):
    with start("serve", path, "--port", 0, "--threads", 1, *flags) as process:
        try:
            yield re.search(r"http://127.0.0.1:\d+", process.stderr.readline())[0], process
        finally:
            process.kill()
