"""Estimates a study's time from the size of its model, and chooses defaults that suit it."""

import logging
import math
from dataclasses import replace
from statistics import fmean

from edge_rec.checkpoint.checkpoint import Checkpoint, fitting_operations, unfitted_prompter
from edge_rec.checkpoint.estimate import Estimate, matmul_speed
from edge_rec.compression.calibration import calibration_samples
from edge_rec.compression.compress import samples_for
from edge_rec.compression.estimate import compression_estimate
from edge_rec.compression.plan import linear_shapes
from edge_rec.compression.ranks import parameters
from edge_rec.conversion.estimate import conversion_estimate
from edge_rec.core.machine import default_threads
from edge_rec.data.dataset import Dataset
from edge_rec.data.split import held_out
from edge_rec.study.study_file import Study

log = logging.getLogger(__name__)

_OPERATIONS_PER_SECOND = 7e10
"""What one recent x86 core does in a second at 8 bits. A Raspberry Pi does far fewer."""
_SECONDS_PER_REQUEST, _SECONDS_PER_ROW = 1e-3, 3.0
_EVALUATION_MINUTES, _SEARCH_MINUTES, _SEARCH_MINUTES_IF_LARGE = 10, 10, 30
_FEWEST_USERS, _FEWEST_IF_SHORT_OF_TIME = 200, 40
"""The first is what expected retention needs."""
_HUGE = 10**9
"""Parameters from which a study keeps only the variants that its verdict needs."""
_NEEDED = ("dense-q8_0", "dense-q4_0", "od-llm-0.5-f16", "fisher-0.5-f16")
_SAMPLE = 50
_FORKS_A_RESULT = 2
_COST_OF_DECODING = 4
"""A token that is written alone takes this many times as long as one in a batch."""


def seconds_per_user(
    study: Study, dense: Checkpoint, dataset: Dataset, speed: float | None = None
) -> float:
    """Estimate one request. Without a `speed`, a rerun gets the same answer and the same users."""
    prompter, cases = (
        unfitted_prompter(dense, dataset, study.settings.prompt),
        held_out(dataset, "valid", _SAMPLE),
    )
    catalog = prompter.catalog
    prompt = fmean(
        [len(prompter.prompt(catalog.numbers(case.history)).tokens) for case in cases] or [1]
    )
    protocol, length = study.protocol, catalog.paths.lengths.mean()
    search = scored = 0.6 * protocol.beams * (length - 1)
    if protocol.writes_lists:
        written = min(protocol.list_length * length, protocol.list_tokens)
        search = scored = _COST_OF_DECODING * written
    elif protocol.scoring_for(titles=prompter.spec.item_format == "title") == "catalogue":
        scored = _FORKS_A_RESULT * protocol.list_length
        search = scored * length / 3
    head = dense.config.vocab_size * dense.config.hidden_size
    products = (prompt + search) * parameters(linear_shapes(dense), {}) + (1 + scored) * head
    return _SECONDS_PER_REQUEST + 2 * products / (
        speed or _OPERATIONS_PER_SECOND * default_threads()
    )


def search_minutes(study: Study, dense: Checkpoint) -> float:
    usual = _SEARCH_MINUTES_IF_LARGE if dense.is_large else _SEARCH_MINUTES
    return study.settings.budgets.minutes or usual


def seconds_to_build(study: Study, dense: Checkpoint, dataset: Dataset) -> float:
    """Estimate the time that fitting the scoring and building the variants take."""
    prompter, estimates = unfitted_prompter(dense, dataset, study.settings.prompt), []
    for options in {variant.compression for variant in study.variants if variant.compression}:
        samples = samples_for(options, prompter, dataset)
        estimates.append(compression_estimate(dense, samples, options))
    for conversion in (variant.conversion for variant in study.variants):
        count = conversion.calibration * conversion.calibrates
        samples = calibration_samples(prompter, dataset, count, conversion.seed)
        estimates.append(conversion_estimate(dense, samples, conversion))
    building = sum(estimate.seconds(dense.device) for estimate in estimates)
    if study.searches:  # It builds at least one candidate, however long that takes.
        building = max(building / len(study.variants), 60 * search_minutes(study, dense))
    return building + Estimate(fitting_operations(dense, prompter, dataset)).seconds(dense.device)


def scaled_to_model(study: Study, dense: Checkpoint, dataset: Dataset) -> Study:
    """Return the study with users and variants that suit the model, and log its likely time."""
    layers, each = parameters(linear_shapes(dense), {}), seconds_per_user(study, dense, dataset)
    if layers > _HUGE:
        study = replace(
            study, variants=[v for v in study.variants if v.name in _NEEDED], on_llama=[]
        )
    rows = 2 if study.searches else len(study.variants) + len(study.on_llama)
    everyone = len(held_out(dataset, study.protocol.split))
    if not (users := study.protocol.users):
        minutes = study.settings.budgets.minutes
        fitting = 60 * min(minutes or math.inf, _EVALUATION_MINUTES) / (rows * each)
        users = max(
            int(float(f"{fitting:.0e}")), _FEWEST_IF_SHORT_OF_TIME if minutes else _FEWEST_USERS
        )
        protocol = study.settings.protocol.replace(users=users if users < everyone else None)
        study = replace(study, settings=study.settings.model_copy(update={"protocol": protocol}))
    users, speed = min(users, everyone), matmul_speed()
    requests = users + 5 * study.settings.rounds
    seconds = rows * (_SECONDS_PER_ROW + requests * seconds_per_user(study, dense, dataset, speed))
    seconds += seconds_to_build(study, dense, dataset)
    log.info(
        "This should take about %s min on this machine, with %s of %s users (--users).",
        *(f"{math.ceil(seconds / 60):,}", f"{users:,}", f"{everyone:,}"),
    )
    return study
