"""A ranker in a process of its own.

That process holds the model and one request, never the dataset or the results. So its peak
memory is what serving costs, and a crash in native code ends as an error message.
"""

import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, Self

from edge_rec.core.errors import UserError
from edge_rec.core.machine import peak_rss_bytes
from edge_rec.data.split import Case
from edge_rec.evaluate.rankers import Ranker


class Worker:
    """The parent's end. `start` must be picklable, and is called in the new process."""

    def __init__(self, start: Callable[[], Ranker], name: str) -> None:
        self._start, self._name = start, name

    def __enter__(self) -> Self:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # numpy multiplies no matrices there, and its idle threads would compete with ggml's.
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        )
        try:
            self.description: dict[str, Any] = self._ask(self._start)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        with suppress(BrokenPipeError), self._process:
            pass

    def answer(self, case: Case, exclude_seen: bool) -> dict[str, Any]:
        return self._ask((case, exclude_seen))

    def peak_rss_bytes(self) -> int:
        return self._ask(None)

    def _ask(self, message: object) -> Any:
        assert self._process.stdin and self._process.stdout
        try:
            _send(message, self._process.stdin)
            reply = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise self._death() from None
        if isinstance(reply, BaseException):
            raise reply
        return reply

    def _death(self) -> Exception:
        status = self._process.wait()
        if status >= 0:
            return RuntimeError(f"the process serving {self._name} failed; its traceback is above")
        causes: dict[int, str] = {
            signal.SIGKILL: "The system may have run out of memory.",
            signal.SIGILL: "llama-cpp-python was built for another CPU: build it again here.",
        }
        cause = causes.get(-status, "The file may be damaged: copy or convert it again.")
        return UserError(
            f"The process serving {self._name} died of {signal.Signals(-status).name}. {cause}"
        )


def _send(message: object, stream: IO[bytes]) -> None:
    pickle.dump(message, stream)
    stream.flush()


def _serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    start = pickle.load(requests)
    began = time.perf_counter()
    ranker: Ranker = start()
    _send(ranker.describe() | {"load_seconds": time.perf_counter() - began}, replies)
    while (request := pickle.load(requests)) is not None:
        case, exclude_seen = request
        began = time.perf_counter()
        items = ranker.rank(case.history, exclude_seen)
        took = round(1000 * (time.perf_counter() - began), 4)
        _send({"items": items, **ranker.details(case.target), "latency_ms": took}, replies)
    _send(peak_rss_bytes(), replies)


def _main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    with os.fdopen(os.dup(1), "wb") as replies:
        os.dup2(2, 1)  # Whatever native code prints must not land among the replies.
        try:
            _serve(sys.stdin.buffer, replies)
        except (UserError, MemoryError) as error:
            _send(error, replies)


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError):  # The parent has gone.
        _main()
