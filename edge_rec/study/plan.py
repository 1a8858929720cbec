"""What a study file says, and the recipes that it names."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from edge_rec.compress.options import Compression, Method
from edge_rec.convert.options import Quant
from edge_rec.core.errors import UserError
from edge_rec.core.settings import Settings
from edge_rec.data.raw.options import Preparation
from edge_rec.evaluate.baselines import Baseline
from edge_rec.evaluate.protocol import Protocol
from edge_rec.prompts.spec import ItemFormat, SpecRequest
from edge_rec.train.options import Device
from edge_rec.train.recipe import Recipe, Tuning

_OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list) else [value])


class VariantTable(Settings):
    """One `[[variant]]` of a recipe under convert/: a row for each quantization."""

    method: Literal["dense"] | Method = "dense"
    keep: float = Field(default=Compression.keep, gt=0, le=1)
    calibration: int = Field(default=Compression.calibration, ge=1)
    rank_multiple: int = Field(default=Compression.rank_multiple, ge=1)
    quant: Annotated[list[Quant], _OneOrMore] = Field(default=["f16"], min_length=1)

    @model_validator(mode="after")
    def _dense_keeps_all(self) -> Self:
        if self.method == "dense" and (stray := self.model_fields_set - {"method", "quant"}):
            raise ValueError(f"{min(stray)} has no effect without a method, such as 'od-llm'")
        return self


class VariantRecipe(Settings):
    variant: list[VariantTable] = Field(min_length=1)


class ModelTable(Settings):
    recipe: Path | None = None
    checkpoint: str | None = None
    base: str | None = None
    device: Device = "cpu"
    minutes: float | None = Field(default=None, gt=0)

    @model_validator(mode="after")
    def _trained_or_given(self) -> Self:
        if self.checkpoint and (self.recipe or self.minutes or self.base):
            raise ValueError("a checkpoint is used as it is. To fine-tune it, name it as `base`")
        return self


class PromptTable(Settings):
    item_format: ItemFormat | None = None
    template: str | None = None
    separator: str | None = None
    terminator: str | None = None
    history: int | None = Field(default=None, ge=1)
    descriptions: bool | None = None
    item_tokens: int | None = Field(default=None, ge=1)
    prompt_tokens: int | None = Field(default=None, ge=1)


class StudyFile(Settings):
    data: str | None = Field(default=None, min_length=1)
    log: Path | None = None
    prepare: Preparation = Preparation()
    index: Path | None = None
    variants: Path | None = None
    baselines: tuple[Baseline, ...] = ("popularity", "markov")
    also_on_llama: list[str] | None = None
    threads: int | None = Field(default=None, ge=1)
    seed: int = Field(default=0, ge=0, lt=2**32)
    model: ModelTable = ModelTable()
    prompt: PromptTable = PromptTable()
    protocol: Protocol = Protocol()

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.data is None) == (self.log is None):
            raise ValueError("a study needs either `data`, a dataset, or `log`, a file to prepare")
        if self.data and "prepare" in self.model_fields_set:
            raise ValueError("[prepare] is for a `log`, and `data` is prepared already")
        return self


_USUAL_VARIANTS = VariantRecipe(
    variant=[
        VariantTable(quant=["f16", "q8_0", "q4_0"]),
        VariantTable(method="od-llm", quant=["f16", "q4_0"]),
    ]
)


@dataclass(frozen=True)
class Variant:
    compression: Compression | None
    quant: Quant

    @property
    def checkpoint_name(self) -> str:
        if (asked := self.compression) is None:
            return "dense"
        samples = f"-c{asked.calibration}" * (asked.calibration != Compression.calibration)
        multiple = f"-r{asked.rank_multiple}" * (asked.rank_multiple != Compression.rank_multiple)
        return f"{asked.method}-{asked.keep:g}{samples}{multiple}"

    @property
    def name(self) -> str:
        return f"{self.checkpoint_name}-{self.quant}"


@dataclass(frozen=True)
class Study:
    folder: Path
    """Where the file's relative paths start."""
    settings: StudyFile
    recipe: Recipe | Tuning | None
    variants: list[Variant]
    on_llama: list[str]

    @property
    def request(self) -> SpecRequest:
        return SpecRequest(**self.settings.prompt.model_dump())


def read_study(path: Path) -> Study:
    """Read and check everything, so that no slip is found after an hour of training."""
    return _study(StudyFile.read(path), path)


def study_of_log(
    log: Path, preparation: Preparation, minutes: float | None, users: int | None
) -> Study:
    """The usual study: a small model over semantic codes, quantized and factored."""
    settings = StudyFile(
        log=log,
        prepare=preparation,
        model=ModelTable(minutes=minutes),
        prompt=PromptTable(item_format="semantic"),
        protocol=Protocol(users=users),
    )
    return _study(settings, Path())


def _study(settings: StudyFile, path: Path) -> Study:
    folder = path.parent
    tables = (
        VariantRecipe.read(folder / settings.variants) if settings.variants else _USUAL_VARIANTS
    )
    kind = Tuning if settings.model.base else Recipe
    recipe = kind.read(folder / settings.model.recipe) if settings.model.recipe else None
    listed = [
        Variant(_compression(table, settings.seed), quant)
        for table in tables.variant
        for quant in table.quant
    ]
    variants = list(dict.fromkeys(listed))
    dense = [variant.name for variant in variants if variant.compression is None]
    on_llama = dense[:1] if settings.also_on_llama is None else settings.also_on_llama
    if strangers := [name for name in on_llama if name not in dense]:
        raise UserError(
            f"{path}: also_on_llama names {strangers[0]!r}, which is not one of the dense "
            f"variants ({', '.join(dense) or 'there are none'})."
        )
    return Study(folder, settings, recipe, variants, list(dict.fromkeys(on_llama)))


def _compression(table: VariantTable, seed: int) -> Compression | None:
    if table.method == "dense":
        return None
    return Compression(table.method, table.keep, table.calibration, table.rank_multiple, seed)
