"""What a compression is asked to do. Importing this does not import torch."""

from dataclasses import dataclass
from typing import Literal

from edge_rec.core.errors import UserError

Method = Literal["svd", "whiten", "od-llm", "anchored", "distill", "narrow"]
DISTILL_MINUTES = 5.0


@dataclass(frozen=True)
class CompressOptions:
    method: Method = "od-llm"
    keep: float = 0.5
    calibration: int = 256
    rank_multiple: int = 32
    seed: int = 0
    minutes: float | None = None
    keep_tables: float | None = None
    """The share kept of the embedding and the head. None leaves them whole."""

    def __post_init__(self) -> None:
        for flag, share in (("--keep", self.keep), ("--keep-tables", self.keep_tables)):
            if share is not None and not 0 < share <= 1:
                raise UserError(
                    f"{flag} is the share of the parameters that is kept, between 0 and 1, "
                    f"not {share:g}. For half, pass 0.5."
                )
        if self.keep_tables and self.method == "narrow":
            raise UserError("--keep-tables makes factors, and narrow is for a model without any.")

    @property
    def training_minutes(self) -> float | None:
        """The time for the whole compression, if it ends in distillation."""
        if self.method == "distill":
            return self.minutes or DISTILL_MINUTES
        return self.minutes if self.method == "narrow" else None
