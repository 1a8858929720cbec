"""Fits a study's evaluation to the size of its model: how many users, workers and requests."""

import math
from dataclasses import dataclass
from statistics import fmean

from edge_rec.core.machine import default_threads, memory_bytes
from edge_rec.data.dataset import Dataset
from edge_rec.data.split import held_out
from edge_rec.evaluation.latency.timing import REQUESTS_FOR_A_P95
from edge_rec.evaluation.options import EvalProtocol, ExecutionOptions
from edge_rec.study.outline import ModelOutline
from edge_rec.study.study_file import Study

_OPERATIONS_PER_SECOND = 7e10
"""What one recent x86 core does at 8 bits. It is not measured, so a rerun has the same users."""
_SECONDS_PER_REQUEST = 1e-3
_SAMPLE, _FORKS_A_RESULT = 50, 2
_COST_OF_DECODING = 4
"""A token that is written alone takes this many times as long as one in a batch."""
_FEWEST_USERS, _FEWEST_IF_SHORT_OF_TIME = 200, 40
"""The first is what expected retention needs."""
_FREE_SECONDS = 10
"""A quick model gets as many users for each row as it answers in this time."""
_TIMING_SECONDS, _SECONDS_FOR_MORE_USERS = 240, 900
_SEARCH_MINUTES, _SEARCH_MINUTES_IF_LARGE = 10, 20
_SECONDS_A_WORKER = 2
"""A worker with less work than this is not worth its start."""
_BYTES_A_WORKER = 2 * 10**8


@dataclass(frozen=True)
class RequestCost:
    operations: float

    def seconds(self, speed: float | None = None) -> float:
        """Estimate one request, at this many operations a second or at the usual number."""
        speed = speed or _OPERATIONS_PER_SECOND * default_threads()
        return _SECONDS_PER_REQUEST + self.operations / speed


def request_cost(model: ModelOutline, dataset: Dataset, protocol: EvalProtocol) -> RequestCost:
    prompter, catalog, config = model.prompter, model.prompter.catalog, model.shape.config
    histories = [catalog.known_numbers(c.history) for c in held_out(dataset, "valid", _SAMPLE)]
    prompt = fmean([len(prompter.prompt(items).tokens) for items in histories if items] or [1])
    length = catalog.paths.lengths.mean()
    search = scored = 0.6 * model.answering.beams * (length - 1)
    if model.answering.writes_lists:
        written = min(protocol.list_length * length, model.answering.list_tokens)
        search = scored = _COST_OF_DECODING * written
    elif model.answering.scoring == "catalogue":
        scored = _FORKS_A_RESULT * protocol.list_length
        search = scored * length / 3
    head = config.vocab_size * config.hidden_size
    return RequestCost(2 * ((prompt + search) * model.shape.layer_parameters + (1 + scored) * head))


def first_users(study: Study, seconds_each: float, files: int) -> int:
    """Return how many users get whole lists. If the plan picks the users, every row has these."""
    users = max(_FEWEST_USERS, _rounded(_FREE_SECONDS / seconds_each))
    if seconds := _given_seconds(study):
        affordable = _rounded(seconds / (files * seconds_each))
        return min(users, max(affordable, _FEWEST_IF_SHORT_OF_TIME))
    return users


def seconds_for_more_users(study: Study, seconds_so_far: float) -> float:
    """Return the time for the users that decide the verdict. A slow model gets as long again."""
    if seconds := _given_seconds(study):
        return min(seconds - seconds_so_far, _SECONDS_FOR_MORE_USERS)
    return max(seconds_so_far, _SECONDS_FOR_MORE_USERS)


def _given_seconds(study: Study) -> float:
    """Return --minutes in seconds, if they also limit the evaluation of a given model."""
    minutes = study.settings.budgets.minutes
    return 60 * minutes if minutes and study.checkpoint and study.picks_users else 0


def _rounded(count: float) -> int:
    return int(float(f"{count:.0e}"))


def timed_requests(seconds_each: float, files: int, users: int) -> int:
    """Return the requests that a p95 needs, or fewer for a slow model or a few users."""
    return min(REQUESTS_FOR_A_P95, users, int(_TIMING_SECONDS / (files * seconds_each)))


def on_all_cores(given: ExecutionOptions, model: ModelOutline, seconds: float) -> ExecutionOptions:
    """Return a worker for each core, as memory allows, unless the threads or workers are given.

    Each ranks for one user at a time, as a server does.
    """
    if given.threads or given.scheduler or "workers" in given.model_fields_set:
        return given
    fitting = memory_bytes()[0] / 2 // (2 * model.shape.parameters + _BYTES_A_WORKER)
    useful = math.ceil(seconds * default_threads() / _SECONDS_A_WORKER)
    return given.replace(workers=max(1, int(min(default_threads(), fitting, useful))))


def search_minutes(study: Study, model: ModelOutline) -> float:
    usual = _SEARCH_MINUTES_IF_LARGE if model.shape.is_large else _SEARCH_MINUTES
    return study.settings.budgets.minutes or usual
