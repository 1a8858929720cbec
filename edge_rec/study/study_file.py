"""What a study file says, and the recipes that it names."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from edge_rec.core.errors import UserError
from edge_rec.core.settings import Settings
from edge_rec.data.raw.options import PrepareOptions
from edge_rec.evaluate.baselines import Baseline
from edge_rec.evaluate.options import FEWEST_ROUNDS, ROUNDS, EvalProtocol
from edge_rec.prompts.spec import ItemFormat, PromptOptions
from edge_rec.study.variants import USUAL_VARIANTS, Variant, VariantRecipe
from edge_rec.train.options import Device
from edge_rec.train.recipe import FineTuneRecipe, Recipe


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
    prepare: PrepareOptions = PrepareOptions()
    index: Path | None = None
    variants: Path | None = None
    baselines: tuple[Literal[Baseline, "sasrec"], ...] = ("popularity", "markov")
    also_on_llama: list[str] | None = None
    threads: int | None = Field(default=None, ge=1)
    workers: int = Field(default=1, ge=1)
    batch: int = Field(default=1, ge=1, le=64)
    rounds: int = Field(default=ROUNDS, ge=0)
    seed: int = Field(default=0, ge=0, lt=2**32)
    model: ModelTable = ModelTable()
    prompt: PromptTable = PromptTable()
    protocol: EvalProtocol = EvalProtocol()

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.data is None) == (self.log is None):
            raise ValueError("a study needs either `data`, a dataset, or `log`, a file to prepare")
        if self.data and "prepare" in self.model_fields_set:
            raise ValueError("[prepare] is for a `log`, and `data` is prepared already")
        if 0 < self.rounds < FEWEST_ROUNDS:
            raise ValueError(f"rounds must be at least {FEWEST_ROUNDS}, or 0 for none")
        return self


@dataclass(frozen=True)
class Study:
    folder: Path
    """Where the file's relative paths start."""
    settings: StudyFile
    recipe: Recipe | FineTuneRecipe | None
    variants: list[Variant]
    on_llama: list[str]

    @property
    def prompt(self) -> PromptOptions:
        return PromptOptions(**self.settings.prompt.model_dump())


def read_study(path: Path) -> Study:
    """Read and check everything, so that no slip is found after an hour of training."""
    return _study(StudyFile.read(path), path)


def study_of_log(
    log: Path,
    preparation: PrepareOptions,
    item_format: ItemFormat | None,
    minutes: float | None,
    users: int | None,
    threads: int | None,
) -> Study:
    """The usual study: a small model, over semantic codes by default, quantized and factored."""
    settings = StudyFile(
        log=log,
        prepare=preparation,
        threads=threads,
        model=ModelTable(minutes=minutes),
        prompt=PromptTable(item_format=item_format or "semantic"),
        protocol=EvalProtocol(users=users),
    )
    return _study(settings, Path())


def _is_dense(variant: Variant) -> bool:
    compression = variant.compression
    return compression is None or compression.method == "narrow" or variant.conversion.merge


def _study(settings: StudyFile, path: Path) -> Study:
    folder = path.parent
    tables = VariantRecipe.read(folder / settings.variants) if settings.variants else USUAL_VARIANTS
    kind = FineTuneRecipe if settings.model.base else Recipe
    recipe = kind.read(folder / settings.model.recipe) if settings.model.recipe else None
    variants = tables.variants(settings.seed)
    dense = [variant.name for variant in variants if _is_dense(variant)]
    on_llama = dense[:1] if settings.also_on_llama is None else settings.also_on_llama
    if strangers := [name for name in on_llama if name not in dense]:
        raise UserError(
            f"{path}: also_on_llama names {strangers[0]!r}, which is not one of the dense "
            f"variants ({', '.join(dense) or 'there are none'})."
        )
    return Study(folder, settings, recipe, variants, list(dict.fromkeys(on_llama)))
