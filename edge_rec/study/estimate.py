"""Estimates the time of each step of a plan, from the model's size and this machine's speed."""

import math

from edge_rec.checkpoint.estimate import Estimate, matmul_speed
from edge_rec.checkpoint.fitting import fitting_operations
from edge_rec.compression.calibration import calibration_samples
from edge_rec.compression.compress import samples_for
from edge_rec.compression.estimate import compression_estimate
from edge_rec.conversion.estimate import conversion_estimate
from edge_rec.conversion.options import ConvertOptions
from edge_rec.data.split import training_part
from edge_rec.study import steps
from edge_rec.study.plan import Plan
from edge_rec.study.sizing import search_minutes
from edge_rec.study.steps import SMALL, Step
from edge_rec.training.plan import plan_teacher
from edge_rec.training.recipe import Recipe, built_in

_SECONDS_TO_START = 2.0
_OPERATIONS_TO_LEARN = 24
"""For each parameter and token. It takes 6, and the demo's model has a quarter of matmul speed."""
_REQUESTS_A_ROUND = 5
_ROWS_TO_DECIDE, _SHARE_TO_RANK = 3, 0.4
"""The target's rank alone takes this share of the time of a list."""
_MOST_SCORED_USERS, _SHARE_TO_SCORE = 1000, 0.9
"""For expected retention, the reference scores the listed items in this share of a request."""


def step_seconds(plan: Plan) -> dict[str, float]:
    """Return the seconds of each step by its name. Most time limits count in full."""
    return {step.name: round(_SECONDS_TO_START + seconds_of(step, plan), 1) for step in plan.steps}


def seconds_of(step: Step, plan: Plan) -> float:
    study, model, dataset = plan.study, plan.model, plan.evaluation.dataset
    shape, training = model.shape, model.training
    request = plan.request.seconds(matmul_speed())
    teacher = 60 * plan_teacher(training).recipe.minutes if training and plan.has_teacher else 0
    match step:
        case steps.TrainTeacher():
            return teacher
        case steps.Train() | steps.Refit() if training:
            limit = 60 * training.recipe.minutes - (teacher if step.source else 0)
            return min(limit, _seconds_of_epochs(plan))
        case steps.TrainSmall():
            return 60 * (study.training.minutes or built_in("atomic").minutes)
        case steps.TrainSasrec():
            return 60 * built_in("sasrec").minutes
        case steps.ReadBack():
            return conversion_estimate(shape, [], ConvertOptions()).seconds(shape.device)
        case steps.Search():  # One finalist is then evaluated.
            return 60 * search_minutes(study, model) + plan.users * request
        case steps.Compress():
            samples = samples_for(step.options, model.prompter, dataset, model.answering)
            return compression_estimate(shape, samples, step.options).seconds(shape.device)
        case steps.Convert() if step.source != SMALL:
            return _conversion_estimate(step, plan).seconds(shape.device)
        case steps.Evaluate() if not step.is_baseline:
            lists = plan.evaluation.protocol.lists
            ranks = 0 if lists is None else max(0, plan.users - lists)
            return (plan.users - ranks + _SHARE_TO_RANK * ranks) * request
        case steps.AddUsers():
            ranks = _ROWS_TO_DECIDE * (step.most - step.first)
            return min(step.seconds, ranks * _SHARE_TO_RANK * request)
        case steps.Time():
            requests = max(step.fewest_requests, _REQUESTS_A_ROUND * plan.evaluation.rounds)
            return plan.files * requests * request
        case steps.Compare():
            listed = min(plan.users, plan.evaluation.protocol.lists or plan.users)
            return min(listed, _MOST_SCORED_USERS) * _SHARE_TO_SCORE * request
    return 0


def _seconds_of_epochs(plan: Plan) -> float:
    """Estimate all the epochs of a model that learns from scratch without a teacher."""
    model = plan.model
    recipe = model.training and model.training.recipe
    if not isinstance(recipe, Recipe) or recipe.ranker:
        return math.inf
    items = sum(map(len, training_part(plan.evaluation.dataset).values()))
    tokens = recipe.epochs * items * float(model.prompter.catalog.paths.lengths.mean())
    return Estimate(_OPERATIONS_TO_LEARN * model.shape.parameters * tokens).seconds(
        model.shape.device
    )


def _conversion_estimate(step: steps.Convert, plan: Plan) -> Estimate:
    """The first conversion also fits catalogue scoring, unless training or the file has a fit."""
    model, dataset, options = plan.model, plan.evaluation.dataset, step.options
    count = options.calibration * options.calibrates
    samples = calibration_samples(model.prompter, dataset, count, options.seed) if count else []
    estimate = conversion_estimate(model.shape, samples, options)
    first = next(each for each in plan.steps if isinstance(each, steps.Convert))
    if step is not first or model.is_fitted_file or plan.has_teacher:
        return estimate
    return estimate.after(fitting_operations(model.shape, model.prompter, dataset))
