"""Run workers on a Dask cluster. No disk is shared: a worker that lacks the model is sent it.

Each thread of a Dask worker keeps a serving process of its own, so a crash in native code costs
one task and not the worker.
"""

import logging
import pickle
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from edge_rec import __version__
from edge_rec.core.errors import UserError, require_extra
from edge_rec.core.reading import file_digest
from edge_rec.evaluation.models import EvaluatedModel
from edge_rec.evaluation.runs.records import WorkerFacts
from edge_rec.evaluation.workers.pool import WorkerPool
from edge_rec.evaluation.workers.process import Job, Reply, Worker

log = logging.getLogger(__name__)

_PIECE_BYTES = 16 * 2**20
_SECONDS_A_JOB = 3.0
_SECONDS_TO_CONNECT = 10
_SECONDS_TO_WAIT = 30


_serving: dict[tuple[str, int], tuple[Worker, ExitStack]] = {}
"""On a Dask worker: the serving processes, by the run's key and thread."""


def _folder(key: str, dask_worker: Any) -> Path:
    return Path(dask_worker.local_directory) / f"edge-rec-{key}"


def _has_model(key: str, dask_worker: Any) -> bool:
    return (_folder(key, dask_worker) / "start").exists()


def _receive(key: str, offset: int, piece: bytes, dask_worker: Any) -> None:
    (folder := _folder(key, dask_worker)).mkdir(exist_ok=True)
    with (folder / "model.gguf").open("r+b" if offset else "wb") as file:
        file.seek(offset)
        file.write(piece)


def _accept(
    key: str, version: str, evaluated: EvaluatedModel, warm_up: Job, dask_worker: Any
) -> None:
    if version != __version__:
        raise UserError(f"A Dask worker has edge-rec {__version__}, and this is {version}.")
    (folder := _folder(key, dask_worker)).mkdir(exist_ok=True)
    if evaluated.path:
        if file_digest(path := folder / "model.gguf") != evaluated.facts["model_sha256"]:
            raise UserError(f"{evaluated.name} changed while it was being sent to the cluster.")
        evaluated = replace(evaluated, path=path)
    (folder / "draft").write_bytes(pickle.dumps((evaluated.start, evaluated.name, warm_up)))
    (folder / "draft").replace(folder / "start")


def _answer(key: str, job: Job) -> tuple[Reply, WorkerFacts] | str:
    """Return the reply and the worker's facts, or its address if it does not have the model yet."""
    from distributed import get_worker

    place = key, threading.get_ident()
    if place not in _serving:
        if not (start := _folder(key, get_worker()) / "start").exists():
            return get_worker().address
        running = ExitStack()
        _serving[place] = running.enter_context(Worker(*pickle.loads(start.read_bytes()))), running
    worker, _ = _serving[place]
    return worker.answer(job), worker.description


def _close_session(key: str, dask_worker: Any) -> None:
    for place in [place for place in _serving if place[0] == key]:
        _serving.pop(place)[1].close()
    shutil.rmtree(_folder(key, dask_worker), ignore_errors=True)


class _Cluster:
    def __init__(self, client: Any, evaluated: EvaluatedModel, warm_up: Job, key: str) -> None:
        self._client, self._evaluated, self._warm_up = client, evaluated, warm_up
        self._key = key
        self.description: WorkerFacts = {}

    def capacity(self) -> int:
        return 3 * max(1, sum(self._client.nthreads().values()))

    def submit(self, job: Job) -> Callable[[], Reply]:
        future = self._client.submit(_answer, self._key, job, pure=False)
        return partial(self._reply, job, future)

    def _reply(self, job: Job, future: Any) -> Reply:
        while True:
            try:
                answer = future.result(_SECONDS_TO_WAIT)
            except TimeoutError:
                if not self._client.nthreads():
                    log.warning("The cluster has no workers. Waiting for one; Ctrl-C stops.")
                continue
            if not isinstance(answer, str):
                self.description.update(answer[1])
                return answer[0]
            self.send_model(answer)
            future = self._client.submit(_answer, self._key, job, pure=False)

    def send_model(self, address: str) -> None:
        run = partial(self._client.run, workers=[address])
        try:
            if any(run(_has_model, self._key).values()):
                return
            if path := self._evaluated.path:
                with path.open("rb") as file:
                    while piece := file.read(_PIECE_BYTES):
                        run(_receive, self._key, file.tell() - len(piece), piece)
            run(_accept, self._key, __version__, self._evaluated, self._warm_up)
        except OSError as error:
            if address in self._client.nthreads():  # Otherwise it has died, and others go on.
                raise UserError(
                    f"Cannot send the model to the worker {address}: {error}"
                ) from error


@contextmanager
def dask_pool(
    evaluated: EvaluatedModel, address: str, warm_up: Job, key: str
) -> Iterator[WorkerPool]:
    """Yield a cluster's pool. `key` names the run, so that a resumed one finds its model loaded."""
    require_extra("cluster", "--scheduler", "distributed")
    from concurrent.futures import CancelledError

    from distributed import Client, KilledWorker
    from distributed.comm import CommClosedError

    try:
        client = Client(address, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UserError(f"No Dask scheduler answers at {address}: {error}") from error
    cluster = _Cluster(client, evaluated, warm_up, key)
    try:
        for worker in client.nthreads():
            cluster.send_model(worker)
        yield WorkerPool(cluster.submit, cluster.capacity, _SECONDS_A_JOB, cluster.description)
    except ModuleNotFoundError as error:
        raise UserError(f"Every Dask worker needs edge-rec installed: {error}.") from error
    except (CancelledError, CommClosedError, KilledWorker) as error:
        raise UserError(
            f"The cluster at {address} broke off ({error}). The same command resumes."
        ) from error
    finally:
        with suppress(Exception):  # The cluster may be gone, and cleans up after itself then.
            client.run(_close_session, key, on_error="ignore")
        client.close()
