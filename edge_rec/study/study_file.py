"""Reads and checks a study file, and the recipes that it names."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from edge_rec.conversion.read_back.layout import obstacle_to_compressing
from edge_rec.core.errors import UserError
from edge_rec.core.flag import Flag
from edge_rec.core.reading import user_path
from edge_rec.core.settings import DeviceName, Minutes, Seed
from edge_rec.data.dataset import Dataset
from edge_rec.data.inspection import repeat_share
from edge_rec.data.raw.options import PrepareOptions
from edge_rec.data.split import training_part
from edge_rec.evaluation.baselines.counts import Baseline
from edge_rec.evaluation.options import FEWEST_ROUNDS, ROUNDS, EvalProtocol, Parallelism
from edge_rec.evaluation.protocols.prompts import with_example_read
from edge_rec.prompts.items import history_texts
from edge_rec.prompts.options import PromptOptions
from edge_rec.report.budget_options import BudgetOptions
from edge_rec.report.budgets import Budgets
from edge_rec.runtime.files.gguf_file import is_gguf, read_gguf
from edge_rec.study.variants import USUAL_VARIANTS, Variant, VariantRecipe, VariantTable
from edge_rec.training.options import TrainOptions
from edge_rec.training.recipe import FineTuneRecipe, Recipe, read_recipe

_REPEATS_FOR_BUY_AGAIN = 0.05


class ModelTable(TrainOptions):
    checkpoint: str | None = None
    """A model to use as it is, in place of training one."""

    @model_validator(mode="after")
    def _check_trained_or_given(self) -> Self:
        if self.epochs_from:
            raise ValueError("a study takes the epochs from its own model")
        if self.checkpoint and (self.recipe or self.minutes or self.base or self.all_data):
            raise ValueError("a checkpoint is used as it is. To fine-tune it, name it as `base`")
        return self


class BudgetTable(BudgetOptions):
    minutes: Annotated[Minutes | None, Flag("The time for the search.")] = None
    latency_from: Annotated[Path | None, Flag("A device's runs of this study's files.")] = None


class StudyFile(Parallelism):
    data: str | None = Field(default=None, min_length=1)
    log: Path | Annotated[list[Path], Field(min_length=1)] | None = None
    prepare: PrepareOptions = PrepareOptions()
    index: Path | None = None
    own_codes: bool = False
    """Whether to set the dataset's semantic codes aside, so that training makes its own."""
    variants: Path | None = None
    variant: list[VariantTable] = Field(default_factory=list)
    """The study's own `[[variant]]` tables, in place of a file of them."""
    baselines: tuple[Literal[Baseline, "sasrec", "small"], ...] = ("popularity", "markov")
    also_on_llama: list[str] | None = None
    rounds: int = Field(default=ROUNDS, ge=0, le=1000)
    seed: Seed | Annotated[list[Seed], Field(min_length=1)] = 0
    budgets: BudgetTable = BudgetTable()
    model: ModelTable = ModelTable()
    prompt: PromptOptions = PromptOptions()
    protocol: EvalProtocol = EvalProtocol()

    @property
    def logs(self) -> list[Path]:
        return [self.log] if isinstance(self.log, Path) else self.log or []

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if (self.data is None) == (self.log is None):
            raise ValueError("a study needs either `data`, a dataset, or `log`, a file to prepare")
        if self.data and "prepare" in self.model_fields_set:
            raise ValueError("[prepare] is for a `log`, and `data` is prepared already")
        if self.protocol.candidates and "sasrec" in self.baselines:
            raise ValueError("the sasrec baseline cannot rank candidates")
        if isinstance(self.seed, list) and (
            len(set(self.seed)) < len(self.seed) or "seed" in self.model.model_fields_set
        ):
            raise ValueError("several seeds must all differ, and [model] can then have none")
        if self.variant and self.variants:
            raise ValueError("a study has either [[variant]] tables or a file of `variants`")
        if self.own_codes and self.index:
            raise ValueError("own_codes makes the semantic codes, so leave out `index`")
        if 0 < self.rounds < FEWEST_ROUNDS:
            raise ValueError(f"rounds must be at least {FEWEST_ROUNDS}, or 0 for none")
        return self


@dataclass(frozen=True)
class Study:
    folder: Path
    """Where the file's relative paths start."""
    settings: StudyFile
    training: TrainOptions
    recipe: Recipe | FineTuneRecipe | None
    variants: list[Variant]
    on_llama: list[str]
    seed: int
    budgets: Budgets
    latency_from: Path | None
    other_seeds: "tuple[Study, ...]" = ()
    scales_to_model: bool = False
    """Whether the number of users and the variants will be chosen from the model's size."""
    quantizes_only: bool = False
    """Whether its model is a GGUF file that only llama.cpp runs."""

    @property
    def searches(self) -> bool:
        """Tell whether the study chooses its own variants, by a search under its budgets."""
        names_variants = self.settings.variants or self.settings.variant or self.quantizes_only
        return self.budgets != Budgets() and not names_variants

    def with_budgets(self, budgets: Budgets, latency_from: Path | None = None) -> "Study":
        """Return the study with the given budgets in place of its own, wherever they are set."""
        given = {key: value for key, value in asdict(budgets).items() if value is not None}
        study = replace(
            self,
            budgets=replace(self.budgets, **given),
            latency_from=latency_from or self.latency_from,
        )
        if study.latency_from and not (study.searches and study.budgets.latency):
            raise UserError("--latency-from is for a search under --max-latency.")
        if study.searches and study.protocol.split == "valid":
            raise UserError(
                "A search chooses on the validation target, so its figures there would flatter "
                "the choice. Leave out --split valid, or name the variants in a study file."
            )
        if study.searches and study.other_seeds:
            raise UserError("A search takes one seed. For several, name the variants.")
        return study

    def on_torch_device(self, device: DeviceName) -> "Study":
        """Return the study with its training, compression and rounding on that device."""
        others = tuple(other.on_torch_device(device) for other in self.other_seeds)
        return replace(self, training=self.training.replace(device=device), other_seeds=others)

    def with_baselines_for(self, dataset: Dataset) -> "Study":
        """Add buy-again where users repeat items, and similar where items have titles.

        A study that names its baselines keeps just those.
        """
        if "baselines" in self.settings.model_fields_set:
            return self
        suited = {
            "buy-again": repeat_share(training_part(dataset).values()) > _REPEATS_FOR_BUY_AGAIN,
            "similar": any(dataset.with_texts(needed=False).titles.values()),
        }
        baselines = (*self.settings.baselines, *(name for name in suited if suited[name]))
        return replace(self, settings=self.settings.model_copy(update={"baselines": baselines}))

    @property
    def data(self) -> str | None:
        return self.settings.data and _local_or_named(self.folder, self.settings.data)

    @property
    def checkpoint(self) -> str | None:
        """The model that the study uses as it is, if it trains none."""
        named = self.settings.model.checkpoint
        return named and _local_or_named(self.folder, named)

    @property
    def protocol(self) -> EvalProtocol:
        protocol, file = self.settings.protocol, self.settings.protocol.candidates_file
        return protocol.replace(candidates=self.folder / file) if file else protocol


def check_texts(dataset: Dataset, prompt: PromptOptions) -> None:
    """Refuse a prompt that shows texts which the data lacks, before any model is downloaded."""
    if prompt.asked_format == "title" or any(map(prompt.given.get, ("titles", "descriptions"))):
        history_texts(dataset, prompt.completed("title"))


def stem_of(log: Path) -> str:
    """Return a log's name without its extensions, which names the dataset that is made of it."""
    return Path(log.name.removesuffix(".gz")).stem


def read_study(path: Path) -> Study:
    return checked_study(StudyFile.read(path), path)


def checked_study(settings: StudyFile, path: Path = Path("study")) -> Study:
    """Read and check the files that a study names, so that no mistake shows after training."""
    first, *others = settings.seed if isinstance(settings.seed, list) else [settings.seed]
    untimed = settings.model_copy(update={"rounds": 0, "budgets": BudgetTable()})
    later = tuple(_with_seed(untimed, path, seed) for seed in others)
    return replace(_with_seed(settings, path, first), other_seeds=later)


def _with_seed(settings: StudyFile, path: Path, seed: int) -> Study:
    folder, model = path.parent, settings.model
    protocol, prompt = with_example_read(settings.protocol, settings.prompt, folder)
    settings = settings.model_copy(update={"protocol": protocol, "prompt": prompt})
    resolved = {
        "recipe": model.recipe and folder / model.recipe,
        "base": model.base and _local_or_named(folder, model.base),
        "teacher": model.teacher and _local_or_named(folder, model.teacher),
    }
    given = model.model_dump(exclude={"checkpoint", "all_data", "epochs_from"}, exclude_unset=True)
    is_usual_tuning = model.base and not (model.recipe or model.teacher)
    usual = {
        "seed": seed,
        "for_lists": bool(is_usual_tuning and settings.protocol.search == "list"),
    }
    training = TrainOptions.model_validate(usual | given | resolved)
    recipe = read_recipe(training)
    if isinstance(recipe, Recipe) and (named := settings.prompt.asked_format or recipe.item_format):
        recipe.check_ranker(named)

    file = folder / settings.variants if settings.variants else USUAL_VARIANTS
    tables = (
        VariantRecipe(variant=settings.variant) if settings.variant else VariantRecipe.read(file)
    )
    variants = tables.variants(seed)
    dense = [variant.name for variant in variants if _is_dense(variant)]
    on_llama = dense[:1] if settings.also_on_llama is None else settings.also_on_llama
    if unknown := [name for name in on_llama if name not in dense]:
        raise UserError(
            f"{path}: also_on_llama names {unknown[0]!r}, which is not one of the dense "
            f"variants ({', '.join(dense) or 'there are none'})."
        )
    device = settings.budgets.latency_from and folder / settings.budgets.latency_from
    study = Study(
        folder,
        settings,
        training,
        recipe,
        variants,
        list(dict.fromkeys(on_llama)),
        seed,
        settings.budgets.as_budgets(),
        device,
    )
    study.protocol.as_recorded()  # It reads any file of candidates.
    is_file = study.checkpoint and is_gguf(source := Path(study.checkpoint))
    return replace(
        study, quantizes_only=bool(is_file and obstacle_to_compressing(read_gguf(source)))
    )


def _local_or_named(folder: Path, named: str) -> str:
    """Resolve `named` as a path relative to the study, or leave it as a name to look up."""
    local = folder / user_path(named)
    return str(local) if local.exists() else named


def _is_dense(variant: Variant) -> bool:
    compression = variant.compression
    return compression is None or not compression.traits.makes_factors or variant.conversion.merge
