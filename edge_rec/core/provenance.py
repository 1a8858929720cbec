"""Where a model came from. The record travels from checkpoint to GGUF file to run."""

from typing import NotRequired, Required

from typing_extensions import TypedDict


class Epochs(TypedDict):
    epochs: float
    chosen_epoch: float


class TrainingRecord(Epochs):
    ranker: Epochs | None
    validation_loss: float
    parameters: int
    seconds: float
    seed: int
    recipe: dict[str, object]


class DistillationRecord(TypedDict):
    epochs: float
    seconds: float


class CompressionRecord(TypedDict):
    """It also holds the other options of `compress`."""

    method: str
    keep: float
    rank_multiple: int
    calibration: int
    calibration_tokens: int
    kept: float
    layer_parameters: int
    dense_layer_parameters: int
    training: NotRequired[DistillationRecord]
    blocks: NotRequired[list[int]]
    first: NotRequired[dict[str, object]]
    """The record of a compression that came before. `kept` is then of both together."""


class Provenance(TypedDict, total=False):
    source: Required[str]
    sequences: str
    """The digest of the sequences that it was last trained on."""
    seen_sequences: list[str]
    """The digests of all that it was trained, distilled or calibrated on."""
    all_data: bool
    trained_targets: list[str]
    """With --all-data: a sample of the held-out targets that it learned, each as a short hash."""
    training: TrainingRecord
    compression: CompressionRecord
    quant: str
    table_quant: str
    rounding: str
    rounding_training: DistillationRecord
    dataset: str
    synthetic: bool
    merged: bool
    trimmed_from: int


def seen_sequences(provenance: Provenance) -> list[str]:
    trained = [provenance["sequences"]] if "sequences" in provenance else []
    return provenance.get("seen_sequences", trained)


def having_seen(provenance: Provenance, sequences: str) -> Provenance:
    return {**provenance, "seen_sequences": sorted({*seen_sequences(provenance), sequences})}


def saw_other_sequences(provenance: Provenance, evaluated: str) -> bool:
    """Whether it learned from another split, whose training part may hold this one's targets."""
    return any(sequences != evaluated for sequences in seen_sequences(provenance))


def having_learned_from(provenance: Provenance, teacher: Provenance) -> Provenance:
    """A student may know whatever its teacher has seen."""
    for sequences in seen_sequences(teacher):
        provenance = having_seen(provenance, sequences)
    targets = {*provenance.get("trained_targets", ()), *teacher.get("trained_targets", ())}
    return {**provenance, "trained_targets": sorted(targets)} if targets else provenance
