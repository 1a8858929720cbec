"""What a conversion is asked to do. Importing this imports nothing heavy."""

from dataclasses import dataclass
from typing import Literal

from edge_rec.core.errors import UserError

Quant = Literal[
    "f32", "f16", "q8_0", "q6_k", "q5_k_m", "q5_0", "q4_k_m", "iq4_nl", "q4_0", "q3_k_m", "q2_k"
]
Rounding = Literal["nearest", "imatrix", "gptq"]


def applies(rounding: Rounding, quant: Quant) -> bool:
    if rounding == "gptq":
        return quant == "q4_0"
    return rounding == "nearest" or quant not in ("f32", "f16", "q8_0")


@dataclass(frozen=True)
class ConvertOptions:
    quant: Quant = "f16"
    rounding: Rounding = "nearest"
    calibration: int = 256
    seed: int = 0
    trim_vocab: bool = False
    merge: bool = False

    def __post_init__(self) -> None:
        if not applies(self.rounding, self.quant):
            needs = "q4_0" if self.rounding == "gptq" else "of 6 bits or fewer"
            raise UserError(f"--rounding {self.rounding} needs --quant {needs}, not {self.quant}.")
