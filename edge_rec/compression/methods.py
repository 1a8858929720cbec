"""The compression methods, each a list of steps. Reading this table needs no torch.

A step is a module under `steps/`. It defines any of these functions, which run in this order:

    plan(job, plan) -> plan     chooses the shape of the result: its ranks or its config
    reduce_block(job)           changes one block, while the model passes through a block at a time
    reduce_model(job, plan, folder) -> plan     writes the whole result, in place of that pass
    train(student, teacher, job, folder) -> record      trains the result, if it has minutes
"""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal


@dataclass(frozen=True)
class Step:
    module: str
    calibrates: bool = False
    corrects_drift: bool = False
    """Whether the step needs each block's inputs in the compressed model too."""
    makes_factors: bool = False
    distills: bool = False
    refines: bool = False
    """Whether the step trains each block in turn, within --minutes if they are given."""
    default_minutes: float | None = None
    passes: float = 0
    gram_sets: int = 0
    decompositions: float = 0
    """The step's cost: for each calibration token its passes through the dense layers and its
    sets of input Gram matrices, and its float64 operations for each weight and unit of width."""


class Method:
    """A method has a property if any of its steps has it."""

    def __init__(self, *steps: Step) -> None:
        self.steps = steps
        self.corrects_drift = any(step.corrects_drift for step in steps)
        self.calibrates = self.corrects_drift or any(step.calibrates for step in steps)
        self.makes_factors = any(step.makes_factors for step in steps)
        self.distills = any(step.distills for step in steps)
        self.refines = any(step.refines for step in steps)
        self.trains = self.distills or self.refines
        self.default_minutes = max(step.default_minutes or 0 for step in steps) or None

    def functions(self, name: str) -> list[Callable[..., Any]]:
        """Return the steps' functions of that name, in order."""
        modules = (import_module(f".steps.{step.module}", __package__) for step in self.steps)
        return [getattr(module, name) for module in modules if hasattr(module, name)]


_UNIFORM_RANKS = Step("uniform_ranks", makes_factors=True)
_RANKS_BY_LOSS = Step(
    "ranks_by_loss", calibrates=True, makes_factors=True, passes=3.3, decompositions=8
)
_GRAMS = Step("gather_grams", calibrates=True, passes=1.3)
_TRUNCATE = Step("truncate", decompositions=8)
_ALIGN = Step("align", corrects_drift=True, passes=1, decompositions=2)
_REFIT = Step("refit_and_truncate", corrects_drift=True, passes=4, gram_sets=3, decompositions=15)
_NARROW = Step("narrow", corrects_drift=True, passes=4, gram_sets=3, decompositions=25)
_FISHER = Step("fisher_factors", calibrates=True, makes_factors=True, passes=2.8, decompositions=12)
_REFINE = Step("refine_block", corrects_drift=True, refines=True, passes=3)
_DISTILL = Step("distill", distills=True)

METHODS = {
    "fisher": Method(_FISHER, _REFINE),
    "svd": Method(_UNIFORM_RANKS, _TRUNCATE),
    "whiten": Method(_UNIFORM_RANKS, _GRAMS, _TRUNCATE),
    "od-llm": Method(_UNIFORM_RANKS, _GRAMS, _TRUNCATE, _ALIGN),
    "anchored": Method(_RANKS_BY_LOSS, _REFIT),
    "distill": Method(_RANKS_BY_LOSS, _REFIT, Step("distill", distills=True, default_minutes=5.0)),
    "narrow": Method(_NARROW, _DISTILL),
    "shallow": Method(Step("drop_blocks", calibrates=True, passes=3), _DISTILL),
}

if TYPE_CHECKING:
    MethodName = str
else:
    MethodName = Literal[*METHODS]
