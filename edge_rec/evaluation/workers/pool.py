"""Run workers on this machine, which answer jobs in parallel."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

from edge_rec.evaluation.models import EvaluatedModel
from edge_rec.evaluation.runs.records import WorkerFacts
from edge_rec.evaluation.workers.process import Job, Reply, Worker

_SECONDS_A_JOB = 0.3


@dataclass(frozen=True)
class WorkerPool:
    submit: Callable[[Job], Callable[[], Reply]]
    """Starts a job, or queues it, and returns what waits for its reply."""
    capacity: Callable[[], int]
    """How many jobs should be under way at once."""
    job_seconds: float
    """How long a job should take. With 0, it is one batch."""
    description: WorkerFacts


@contextmanager
def local_pool(evaluated: EvaluatedModel, workers: int, warm_up: Job) -> Iterator[WorkerPool]:
    with ExitStack() as running:
        start = partial(Worker, evaluated.start, evaluated.name, warm_up)
        started = [running.enter_context(start()) for _ in range(workers)]
        first = started[0]
        if workers == 1:  # This process sleeps through each request, so it takes no core from it.
            yield WorkerPool(
                lambda job: partial(first.answer, job), lambda: 1, 0, first.description
            )
            return
        idle = SimpleQueue[Worker]()
        threads = ThreadPoolExecutor(workers)
        running.callback(threads.shutdown, cancel_futures=True)
        for worker in started:
            idle.put(worker)
            running.callback(worker.stop)

        def answer(job: Job) -> Reply:
            worker = idle.get()
            try:
                return worker.answer(job)
            finally:
                idle.put(worker)

        def submit(job: Job) -> Callable[[], Reply]:
            return threads.submit(answer, job).result

        yield WorkerPool(submit, lambda: 3 * workers, _SECONDS_A_JOB, first.description)
