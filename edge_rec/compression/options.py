"""The options of `compress`."""

from typing import Annotated, Self

from annotated_types import Ge
from pydantic import AfterValidator, Field, model_validator

from edge_rec.compression.methods import METHODS, Method, MethodName
from edge_rec.core.errors import UserError
from edge_rec.core.flag import Flag
from edge_rec.core.settings import Minutes, Options, Seed
from edge_rec.runtime.options import ScoringName


def _share(value: float) -> float:
    if not 0 < value <= 1:
        raise ValueError("the share that is kept lies between 0 and 1. For half, pass 0.5")
    return value


Share = Annotated[float, Field(allow_inf_nan=True), AfterValidator(_share)]
Calibration = Annotated[int, Ge(1), Flag("How many training histories to calibrate on.", label="c")]
CALIBRATION = 256
PreservedScoring = Annotated[
    ScoringName | None,
    Flag("For titles, the scoring to preserve and record.", shown_default="as the model records"),
]


class CompressOptions(Options):
    method: Annotated[MethodName, Flag("How the layers are made smaller.")] = "fisher"
    keep: Annotated[Share, Flag("The share of the layers' parameters that is kept.")] = 0.5
    calibration: Calibration = CALIBRATION
    rank_multiple: Annotated[
        int, Ge(1), Flag("Ranks are multiples of this. 32 quantizes; 1 is the paper's.", label="r")
    ] = 32
    keep_tables: Annotated[
        Share | None, Flag("Factor the embedding and the head too, keeping this share.", label="t")
    ] = None
    minutes: Annotated[
        Minutes | None,
        Flag(
            "The time for fisher (no limit by default) or distill (5). "
            "With it, narrow and shallow distill too.",
            label="m",
        ),
    ] = None
    scoring: PreservedScoring = None
    seed: Seed = 0

    @model_validator(mode="after")
    def _tables_need_factors(self) -> Self:
        if self.keep_tables and not self.traits.makes_factors:
            raise UserError(f"--keep-tables makes factors, and {self.method} makes a dense model.")
        return self

    @property
    def traits(self) -> Method:
        return METHODS[self.method]

    @property
    def calibrates(self) -> bool:
        return self.traits.calibrates or self.keep_tables is not None

    @property
    def training_minutes(self) -> float | None:
        """Return the time for the whole compression, if it trains and has a limit."""
        return (self.minutes or self.traits.default_minutes) if self.traits.trains else None

    @property
    def distills(self) -> bool:
        return self.traits.distills and self.training_minutes is not None
