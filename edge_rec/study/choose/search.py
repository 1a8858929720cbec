"""Screens candidates in closed form, trains the best few, and names the finalists.

All of it uses the validation target. The test target only measures the finalists.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain
from pathlib import Path

from typing_extensions import TypedDict

from edge_rec.checkpoint.checkpoint import prompter_for
from edge_rec.compression.options import CALIBRATION
from edge_rec.core.cache_key import cache_key
from edge_rec.core.errors import UserError
from edge_rec.core.machine import memory_bytes
from edge_rec.core.reading import check_version, file_digest, read_json_object
from edge_rec.core.records import validated
from edge_rec.core.time_budget import TimeBudget
from edge_rec.core.writing import replace_json
from edge_rec.evaluation.runs.folder import SUMMARY
from edge_rec.remote.device import Device
from edge_rec.remote.ssh import DeviceError
from edge_rec.report.budgets import Budgets
from edge_rec.report.records import SearchedFile, SearchRecord
from edge_rec.study.build import Builder
from edge_rec.study.choose.candidates import Candidate, candidate_space
from edge_rec.study.choose.costs import Trial
from edge_rec.study.choose.policies import Policy, policy_for
from edge_rec.study.choose.screening import Screening
from edge_rec.study.plan import Plan
from edge_rec.study.progress import cause_of_failure
from edge_rec.study.sizing import search_minutes
from edge_rec.study.study_file import Study
from edge_rec.study.variants import Variant

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_SCREENING_SHARE, _REFERENCE_SHARE = 0.25, 0.03
"""The shares of the minutes for all screening, and for one pass of the reference."""
_USERS = (40, 1000)
_MOST_SCREENED, _MOST_REFINED = 7, 2
_MOST_TRAINED_PARAMETERS = 6 * 10**7
"""A larger model gets too few steps on a CPU, so GPTQ rounds it instead."""
_FEWEST_MINUTES, _MINUTES_FOR_AN_LLM = 0.1, 8
"""With less than that for each, fewer candidates are trained."""
_NOT_WORTH_TRAINING = 0.998
_BYTES_FOR_ALL_DATA = 5000
"""A file that is refitted on all the data also holds hashes of its targets."""


class _State(TypedDict):
    key: str
    seconds: float
    finished: bool
    screened: list[str]
    refined: dict[str, float] | None
    """The minutes for each candidate that is refined, once they are settled."""


@dataclass(frozen=True)
class SearchResult:
    reference: Variant
    finalists: Mapping[str, list[Variant]]
    """Those for each host, or under "" for any machine. The best comes first."""
    budgets: Budgets
    """The budgets as they apply on this machine."""
    record: SearchRecord

    @property
    def variants(self) -> list[Variant]:
        return [*dict.fromkeys([self.reference, *chain(*self.finalists.values())])]

    def proposed(self, host: str = "") -> list[str]:
        return [variant.name for variant in self.finalists.get(host) or self.finalists.get("", [])]


def search_under_budgets(plan: Plan, builder: Builder, devices: Sequence[Device]) -> SearchResult:
    """Run the search, or carry on with the one that search.json describes."""
    study, out, dense, dataset = plan.study, plan.evaluation.folder, builder.dense, builder.dataset
    budgets, seconds = study.budgets, 60 * search_minutes(study, plan.model)
    time_budget, threads = TimeBudget.of(seconds / 60), plan.execution.threads
    if budgets.latency is None and budgets.memory is None:
        devices = ()  # The other budgets are the same on any machine.
    if budgets.size and study.settings.model.all_data:
        budgets = replace(budgets, size=budgets.size - _BYTES_FOR_ALL_DATA)
    users = min(max(int(_REFERENCE_SHARE * seconds / plan.request.seconds()), _USERS[0]), _USERS[1])
    protocol = study.protocol.replace(split="valid", users=users, lists=None, candidates=None)
    prompter, trims = prompter_for(dense, dataset, builder.prompt), not study.settings.keep_vocab
    space = candidate_space(dense, prompter, dataset, study.seed, trim_vocab=trims)

    device = study.latency_from and sorted(map(file_digest, study.latency_from.rglob(SUMMARY)))
    device = device or [each.host for each in devices] or None
    options = [asdict(budgets), seconds, protocol.as_stored(), threads, study.seed]
    options += ["keep_vocab"] * (not trims)
    inputs = [dense.digest, dataset.sequences_digest, prompter.spec.as_stored(), device]
    state = _read_state(out, cache_key("search", options, inputs), study.options.rebuild)
    return _Search(
        study,
        out,
        budgets,
        policy_for(budgets),
        seconds,
        time_budget.less(state["seconds"]),
        state,
        Screening(builder, out / "search", protocol, threads, devices),
        space.reference,
        {candidate.variant.name: candidate for candidate in space},
        _MINUTES_FOR_AN_LLM if dense.is_large else _FEWEST_MINUTES,
    ).run()


def _read_state(out: Path, key: str, rebuild: bool) -> _State:
    if (path := out / "search.json").exists() and not rebuild:
        stored = read_json_object(path)
        check_version(stored.get("format_version"), FORMAT_VERSION, path)
        if stored.get("key") == key:
            log.info("Carrying on with the search in %s.", out)
            return validated(_State, stored, path)
    return {"key": key, "seconds": 0.0, "finished": False, "screened": [], "refined": None}


@dataclass
class _Search:
    _study: Study
    _out: Path
    _budgets: Budgets
    _policy: Policy
    _seconds: float
    _time_budget: TimeBudget
    _state: _State
    _screening: Screening
    _reference: Candidate
    _candidates: dict[str, Candidate]
    _minutes_for_each: float

    def run(self) -> SearchResult:
        screening, slowdown = self._screening, None
        screening.add(self._reference, self._reference.variant)
        if self._study.latency_from and self._budgets.latency:
            slowdown = screening.slowdown_of(self._study.latency_from, self._out / "gguf")
            self._budgets = replace(self._budgets, latency=self._budgets.latency / slowdown)
        if self._budgets.loss is not None or not self._fitting(screening.trials):
            self._screen()
        screening.score()
        self._refine()
        trials = screening.trials
        finalists = {
            host: self._finalists([replace(t, costs=t.costs_by_host[host]) for t in trials])
            for host in trials[0].costs_by_host
        } or {"": self._finalists(trials)}
        self._save(finished=True)
        return SearchResult(
            self._reference.variant,
            finalists,
            replace(self._budgets, size=self._study.budgets.size),
            self._record([*chain(*finalists.values())], slowdown),
        )

    def _finalists(self, trials: list[Trial]) -> list[Variant]:
        if fitting := self._fitting(trials):
            return [t.variant for t in self._policy.finalists(fitting, trials[0], self._budgets)]
        return [min(trials, key=lambda trial: trial.costs.share_of(self._budgets)).variant]

    def _screen(self) -> None:
        for name in self._state["screened"]:
            self._try(self._candidates[name])
        while self._state["refined"] is None and (candidate := self._next_to_screen()):
            self._try(candidate)
            self._state["screened"].append(candidate.variant.name)
            self._save()

    def _next_to_screen(self) -> Candidate | None:
        fitting, tried = self._fitting(self._screening.trials[1:]), set(self._state["screened"])
        # Until something fits, the screening may take all the time.
        share, most = (_SCREENING_SHARE, _MOST_SCREENED) if fitting else (1, 2 * _MOST_SCREENED)
        if tried and (self._spent > share * self._seconds or len(tried) >= most):
            return None
        shares = {
            candidate: self._screening.predicted_costs(candidate).share_of(self._budgets)
            for candidate in self._candidates.values()
        }
        affordable = [candidate for candidate in shares if shares[candidate] <= 1]
        if fitting or any(candidate.variant.name not in tried for candidate in affordable):
            return self._policy.next_to_screen(affordable, fitting, tried, self._budgets)
        nearest = min(shares, key=lambda candidate: (shares[candidate], candidate.file_bytes))
        return None if nearest.variant.name in tried else nearest

    def _refine(self) -> None:
        if (minutes_by_name := self._state["refined"]) is None:
            minutes_by_name = self._state["refined"] = self._minutes_for_refining()
            self._save()
        for name, minutes in minutes_by_name.items():
            candidate = self._candidates[name]
            compression = candidate.variant.compression
            if self._can_train(candidate):
                self._try(candidate, rounding="learned", minutes=minutes)
            else:
                calibration = compression.calibration if compression else CALIBRATION
                self._try(candidate, rounding="gptq", calibration=calibration)
        if minutes_by_name:
            self._screening.score()

    def _minutes_for_refining(self) -> dict[str, float]:
        """Choose the trials to refine, and divide the time that is left among them."""
        trials = self._screening.trials
        refinable = [
            trial
            for trial in self._fitting(trials[1:])
            if trial.retained < _NOT_WORTH_TRAINING
            and (self._can_train(trial.candidate) or trial.variant.conversion.quant == "q4_0")
        ]
        # Each is screened once more, and then the reference scores all the lists.
        minutes = (0.95 * self._seconds - self._spent - 2 * self._spent / len(trials)) / 60
        affordable = max(minutes > _FEWEST_MINUTES, int(minutes / self._minutes_for_each))
        chosen = self._policy.to_refine(refinable, self._fitting(trials), self._budgets)
        chosen = chosen[: min(affordable, _MOST_REFINED)]
        return {trial.variant.name: math.floor(10 * minutes / len(chosen)) / 10 for trial in chosen}

    def _can_train(self, candidate: Candidate) -> bool:
        can_teach = 8 * self._reference.parameters < memory_bytes()[0]
        return can_teach and candidate.parameters <= _MOST_TRAINED_PARAMETERS

    def _fitting(self, trials: list[Trial]) -> list[Trial]:
        return [trial for trial in trials if trial.costs.are_within(self._budgets)]

    def _try(self, candidate: Candidate, **rounding: object) -> None:
        conversion = candidate.variant.conversion.replace(**rounding)
        variant = replace(candidate.variant, conversion=conversion)
        try:
            self._screening.add(candidate, variant)
        except DeviceError:
            raise
        except (UserError, MemoryError) as error:
            log.warning("%s failed: %s", variant.name, cause_of_failure(error))

    def _record(self, finalists: list[Variant], slowdown: float | None) -> SearchRecord:
        trials, is_timed = self._screening.trials, self._budgets.latency is not None

        def beats(a: Trial, b: Trial) -> bool:
            slower = is_timed and a.costs.p95_ms > b.costs.p95_ms
            larger = a.costs.file_bytes > b.costs.file_bytes
            return a.retained > b.retained and not (larger or slower)

        files: list[SearchedFile] = [
            {
                "name": trial.variant.name,
                "file_bytes": int(trial.costs.file_bytes),
                "peak_rss_bytes": int(trial.costs.memory_bytes),
                "p95_ms": trial.costs.p95_ms,
                "retained": trial.retained,
                "fits": trial.costs.are_within(self._budgets),
                "on_front": not any(beats(other, trial) for other in trials),
                "finalist": trial.variant in finalists,
            }
            for trial in trials
        ]
        return {
            "candidates": files,
            "measure": "overlap" if any(trial.by_overlap for trial in trials[1:]) else "expected",
            "users": self._screening.reference_run["users"],
            "seconds": round(self._state["seconds"], 1),
            "device_slowdown": slowdown,
            "recipe": None,
        }

    @property
    def _spent(self) -> float:
        """The seconds used so far. A slow device must not take them from the training."""
        return self._seconds - self._time_budget.seconds_left - self._screening.seconds_on_devices

    def _save(self, *, finished: bool = False) -> None:
        if self._state["finished"]:
            return
        self._state["seconds"], self._state["finished"] = self._spent, finished
        replace_json(self._out / "search.json", {"format_version": FORMAT_VERSION, **self._state})
