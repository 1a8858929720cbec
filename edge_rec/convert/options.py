"""The options of `convert`."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from edge_rec.compress.options import CALIBRATION, Calibration
from edge_rec.core.errors import UserError
from edge_rec.core.flag import Flag
from edge_rec.core.settings import Options, Seed

Quant = Literal[
    "f32",
    "f16",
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
Rounding = Literal["nearest", "imatrix", "gptq"]


def applies(rounding: Rounding, quant: Quant) -> bool:
    if rounding == "gptq":
        return quant == "q4_0"
    return rounding == "nearest" or quant not in ("f32", "f16", "q8_0", "q2_0", "same")


class ConvertOptions(Options):
    quant: Annotated[Quant, Flag("The weights' type. same leaves a GGUF file's as they are.")] = (
        "f16"
    )
    table_quant: Annotated[
        TableQuant | None,
        Flag(
            "The type of the embedding and the head.",
            shown_default="as --quant, but a finer head",
            label="tables-",
        ),
    ] = None
    rounding: Annotated[
        Rounding, Flag("imatrix and gptq (for q4_0) round by what calibration shows to matter.")
    ] = "nearest"
    calibration: Calibration = CALIBRATION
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
            needs = "q4_0" if self.rounding == "gptq" else "q6_k to q2_k"
            raise UserError(f"--rounding {self.rounding} needs --quant {needs}, not {self.quant}.")
        if self.quant == "same" and (self.merge or self.trim_vocab or self.table_quant):
            raise UserError(
                "--quant same leaves the weights alone, so it cannot merge, trim or round."
            )
        return self
