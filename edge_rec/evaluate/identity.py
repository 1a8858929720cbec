"""A run's identity: the cache key of `eval`, kept in parts so that a difference can be named."""

from collections.abc import Mapping

from edge_rec import __version__
from edge_rec.core import machine
from edge_rec.core.cache_key import revision
from edge_rec.core.reading import digest
from edge_rec.data.dataset import Dataset
from edge_rec.evaluate.models import EvaluatedModel
from edge_rec.evaluate.options import EvalProtocol, ExecutionOptions

Identity = dict[str, object]


def machine_of(execution: ExecutionOptions) -> machine.MachineRecord:
    return {"cpu": "a Dask cluster"} if execution.scheduler else machine.describe()


def versions_of(evaluated: EvaluatedModel) -> dict[str, str | None]:
    libraries = ("llama-cpp-python", "numpy") if evaluated.path else ()
    return {"edge-rec": __version__} | {name: machine.version_of(name) for name in libraries}


def identity_of(
    evaluated: EvaluatedModel, dataset: Dataset, protocol: EvalProtocol, execution: ExecutionOptions
) -> Identity:
    """All that a run's lines depend on. The number of users is not: a larger sample extends it."""
    facts = evaluated.facts
    return {
        "model": facts.get("model_sha256", evaluated.name),
        "dataset": digest([dataset.sequences_digest, facts.get("catalog") or dataset.items]),
        "prompt": facts.get("prompt", evaluated.asked),
        **{
            key: value
            for key, value in (protocol.model_dump() | protocol.as_recorded()).items()
            if key != "users"
        },
        **execution.model_dump(exclude={"scheduler", "minutes", "model", "timeout"}),
        "threads": facts["threads"],
        "machine": machine_of(execution),
        "versions": versions_of(evaluated),
        "revision": revision("edge_rec.evaluate.evaluate"),
    }


def differences(stored: Mapping[str, object], new: Identity) -> list[str]:
    """The parts that keep a stored run from being carried on.

    Workers change no list, and neither do the threads that are shared out among them. A run of
    an earlier release lacks the newer parts: its options were then at their defaults.
    """
    defaults = EvalProtocol().model_dump() | ExecutionOptions().model_dump(exclude={"model"})
    old = defaults | {"revision": new["revision"]} | dict(stored)
    ignored = {"workers", "threads"} if old["workers"] != new["workers"] else set()
    return [key for key in new if key not in ignored and old.get(key) != new[key]]
