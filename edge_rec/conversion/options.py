"""The options of `convert`."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from edge_rec.compression.options import CALIBRATION, Calibration, PreservedScoring
from edge_rec.core.errors import UserError
from edge_rec.core.flag import Flag
from edge_rec.core.settings import Minutes, Options, Seed

Quant = Literal[
    "f32",
    "f16",
    "bf16",
    "q8_0",
    "q6_k",
    "q5_k_m",
    "q5_0",
    "q4_k_m",
    "iq4_nl",
    "q4_0",
    "q3_k_m",
    "q2_k",
    "q2_0",
    "same",
]
TableQuant = Literal["f32", "f16", "q8_0", "q6_k", "q5_0", "iq4_nl", "q4_0", "q2_0"]
Rounding = Literal["nearest", "imatrix", "gptq", "learned"]

_LEARNABLE = ("q8_0", "q4_0", "q2_0")
_NEEDS = {"imatrix": "q6_k to q2_k", "gptq": "q4_0", "learned": "q8_0, q4_0 or q2_0"}
_LEARNING_MINUTES = 2.0


def applies(rounding: Rounding, quant: Quant) -> bool:
    if rounding == "learned":
        return quant in _LEARNABLE
    if rounding == "gptq":
        return quant == "q4_0"
    return rounding == "nearest" or quant not in ("f32", "f16", "bf16", "q8_0", "q2_0", "same")


class ConvertOptions(Options):
    quant: Annotated[
        Quant, Flag("The weights' type. same keeps a GGUF file's weights as they are.")
    ] = "f16"
    table_quant: Annotated[
        TableQuant | None,
        Flag(
            "The type of the embedding and the head.",
            shown_default="as --quant, but a finer head",
            label="tables-",
        ),
    ] = None
    rounding: Annotated[
        Rounding,
        Flag("imatrix and gptq use calibration samples. learned distills through the rounding."),
    ] = "nearest"
    calibration: Calibration = CALIBRATION
    minutes: Annotated[
        Minutes | None,
        Flag("The time for learned rounding.", shown_default=f"{_LEARNING_MINUTES:g}", label="m"),
    ] = None
    scoring: PreservedScoring = None
    trim_vocab: Annotated[
        bool, Flag("Drop the tokens that no item or template uses.", label="trimmed")
    ] = False
    drop_tokenizer: Annotated[
        bool, Flag("Leave out the tokenizer, which serving does not need.", label="no-tokenizer")
    ] = False
    merge: Annotated[
        bool, Flag("Multiply factors back, for other tools. It saves nothing.", label="merged")
    ] = False
    seed: Seed = 0

    @model_validator(mode="after")
    def _rounding_applies(self) -> Self:
        if not applies(self.rounding, self.quant):
            needs = _NEEDS[self.rounding]
            raise UserError(f"--rounding {self.rounding} needs --quant {needs}, not {self.quant}.")
        if self.minutes and self.rounding != "learned":
            raise UserError("--minutes is the time for --rounding learned. Pass both, or neither.")
        if self.rounding == "learned" and (
            self.merge or self.table_quant not in (None, "f32", "f16", *_LEARNABLE)
        ):
            raise UserError(
                f"--rounding learned cannot merge. Its tables are f32, f16, {_NEEDS['learned']}."
            )
        if self.quant == "same" and (self.merge or self.table_quant):
            raise UserError("--quant same leaves the weights alone, so it cannot merge or round.")
        return self

    @property
    def calibrates(self) -> bool:
        return self.rounding in ("imatrix", "gptq")

    @property
    def training_minutes(self) -> float | None:
        return (self.minutes or _LEARNING_MINUTES) if self.rounding == "learned" else None
