"""The options of `eval` and `time`: what the figures mean, and how they are computed."""

from functools import partial
from typing import Annotated, Self

from annotated_types import Ge, Le
from pydantic import model_validator

from edge_rec.core.errors import UserError
from edge_rec.core.flag import Flag
from edge_rec.core.machine import default_threads
from edge_rec.core.settings import Minutes, Options
from edge_rec.data.split import Split
from edge_rec.evaluate.metrics import LIST_LENGTH
from edge_rec.runtime.options import EngineName, SearchName, ServingOptions

ROUNDS, FEWEST_ROUNDS = 20, 6
_OPTIONAL_KEYS = ("length_penalty", "prior_weight")

Threads = Annotated[
    int | None, Ge(1), Le(512), Flag("CPU threads.", shown_default="one for each core")
]
_throughput = partial(Flag, panel="Throughput (latencies are then not single-request figures)")


class EvalProtocol(Options):
    """What decides the lists, and so the meaning of the figures."""

    split: Annotated[Split, Flag("The target: the last item, or the one before it.")] = "test"
    users: Annotated[int | None, Ge(1), Flag("Use a seeded sample of this many users.")] = None
    seed: Annotated[int, Ge(0), Flag("Seeds the sample of users.")] = 0
    exclude_seen: Annotated[bool, Flag("Lists hold no item of the user's history.")] = False
    search: Annotated[
        SearchName, Flag("Beam or exact search, a list in free text, or one held to the catalogue.")
    ] = "beam"
    beams: Annotated[int, Ge(1), Flag("How many prefixes the search keeps.")] = ServingOptions.beams
    exact_tokens: Annotated[
        int, Ge(1), Flag("The most tokens that exact search adds to its beam's.")
    ] = 2048
    length_penalty: Annotated[
        float, Ge(0), Le(4), Flag("Divide a score by its tokens to this power. 1 gives their mean.")
    ] = 0.0
    prior_weight: Annotated[
        float, Ge(0), Le(1), Flag("Take off this share of an item's log p without a history.")
    ] = 0.0
    list_template: Annotated[
        str | None, Flag("The whole prompt that asks for a list.", multiline=True)
    ] = None
    list_tokens: Annotated[int, Ge(1), Flag("The most tokens of a list.")] = 512

    @model_validator(mode="after")
    def _can_be_searched(self) -> Self:
        if self.prior_weight and self.search == "exact":
            raise UserError(
                "With --prior-weight no prefix bounds its items, so --search exact cannot be used."
            )
        if (self.length_penalty or self.prior_weight) and self.writes_lists:
            raise UserError("--length-penalty and --prior-weight are not for lists in text.")
        return self

    def as_stored(self) -> dict[str, object]:
        """Without the keys that version 1 of runs and packs lacks, while they are off."""
        return self.model_dump(exclude={key for key in _OPTIONAL_KEYS if not getattr(self, key)})

    @property
    def writes_lists(self) -> bool:
        return self.search in ("list", "held-list")


class Parallelism(Options):
    threads: Threads = None
    """For each worker."""
    workers: Annotated[int, Ge(1), Le(512), _throughput("Processes that share the users.")] = 1
    batch: Annotated[int, Ge(1), Le(64), _throughput("Users in each pass of the model.")] = 1


class ExecutionOptions(Parallelism):
    engine: Annotated[
        EngineName | None, Flag("What runs the model.", shown_default="llama, or ggml for factors")
    ] = None
    gpu_layers: Annotated[
        int, Ge(0), Le(9999), Flag("Layers that the llama engine gives to Metal or CUDA.")
    ] = 0
    scheduler: Annotated[
        str | None, _throughput("Spread the users over a Dask cluster.", metavar="ADDRESS")
    ] = None
    minutes: Annotated[Minutes | None, Flag("Stop within this time, with a smaller sample.")] = None

    @model_validator(mode="after")
    def _one_pool(self) -> Self:
        if self.scheduler and self.workers > 1:
            raise UserError("--workers is for this machine. With --scheduler, Dask has its own.")
        return self

    @property
    def single_request(self) -> bool:
        """Whether each request has this machine to itself, as it would on a device."""
        return self.workers == self.batch == 1 and not self.scheduler

    def serving(self, protocol: EvalProtocol) -> ServingOptions:
        share = 1 if self.scheduler else max(1, default_threads() // self.workers)
        return ServingOptions(
            engine=self.engine,
            threads=self.threads or share,
            beams=protocol.beams,
            k=LIST_LENGTH,
            exact_tokens=protocol.exact_tokens if protocol.search == "exact" else None,
            batch=self.batch,
            gpu_layers=self.gpu_layers,
            length_penalty=protocol.length_penalty,
            prior_weight=protocol.prior_weight,
        )


class TimeOptions(Options):
    rounds: Annotated[int, Ge(FEWEST_ROUNDS), Le(1000), Flag("How many turns each model gets.")] = (
        ROUNDS
    )
    threads: Threads = None
