"""The choices that decide what an evaluation's figures mean, and those that decide how it runs."""

from dataclasses import dataclass

from pydantic import Field

from edge_rec.core.errors import UserError
from edge_rec.core.machine import default_threads
from edge_rec.core.settings import Settings
from edge_rec.data.split import Split
from edge_rec.evaluate.metrics import K
from edge_rec.runtime.options import (
    EXACT_TOKENS,
    LIST_TOKENS,
    EngineName,
    SearchName,
    ServingOptions,
)

ROUNDS, FEWEST_ROUNDS = 20, 6
"""Of a timing in turns."""


class EvalProtocol(Settings):
    split: Split = "test"
    users: int | None = Field(default=None, ge=1)
    seed: int = Field(default=0, ge=0)
    exclude_seen: bool = False
    search: SearchName = "beam"
    beams: int = Field(default=ServingOptions.beams, ge=1)
    exact_tokens: int = Field(default=EXACT_TOKENS, ge=1)
    list_template: str | None = None
    list_tokens: int = Field(default=LIST_TOKENS, ge=1)

    @property
    def writes_lists(self) -> bool:
        return self.search in ("list", "held-list")


@dataclass(frozen=True)
class ExecutionOptions:
    engine: EngineName | None = None
    threads: int | None = None
    """For each worker."""
    gpu_layers: int = 0
    workers: int = 1
    batch: int = 1
    scheduler: str | None = None
    minutes: float | None = None

    def __post_init__(self) -> None:
        if self.scheduler and self.workers > 1:
            raise UserError("--workers is for this machine. With --scheduler, Dask has its own.")

    @property
    def single_request(self) -> bool:
        """Whether each request has this machine to itself, as it would on a device."""
        return self.workers == self.batch == 1 and not self.scheduler

    def serving(self, protocol: EvalProtocol) -> ServingOptions:
        share = 1 if self.scheduler else max(1, default_threads() // self.workers)
        exact = protocol.exact_tokens if protocol.search == "exact" else None
        threads = self.threads or share
        return ServingOptions(
            self.engine, threads, protocol.beams, K, exact, self.batch, self.gpu_layers
        )
