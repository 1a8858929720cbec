"""What a compression is asked to do. Importing this does not import torch."""

from dataclasses import dataclass
from typing import Literal

from edge_rec.core.errors import UserError

Method = Literal["svd", "whiten", "od-llm"]


@dataclass(frozen=True)
class Compression:
    method: Method = "od-llm"
    keep: float = 0.5
    calibration: int = 256
    rank_multiple: int = 32
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 < self.keep <= 1:
            raise UserError(
                "--keep is the share of the parameters that is kept, between 0 and 1, "
                f"not {self.keep:g}. For half, pass 0.5."
            )
