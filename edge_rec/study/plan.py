"""`plan` lists a study's steps. Execution, the progress display and the pack all read that list."""

from collections.abc import Sequence
from pathlib import Path

from edge_rec.checkpoint.metadata import CheckpointMetadata
from edge_rec.conversion.options import ConvertOptions
from edge_rec.core.provenance import FROM_SCRATCH
from edge_rec.runtime.files.gguf_file import is_gguf
from edge_rec.runtime.options import EngineName
from edge_rec.study import steps
from edge_rec.study.steps import DENSE, SMALL, Step
from edge_rec.study.study_file import Study, stem_of
from edge_rec.study.variants import Variant, checkpoint_name
from edge_rec.training.recipe import FineTuneRecipe
from edge_rec.training.sasrec import LISTS


def plan(study: Study, finalists: Sequence[Variant] = ()) -> list[Step]:
    """Return the study's steps in the order in which they run. The first row is the reference.

    A study that searches has no variants until the search has chosen its `finalists`.
    """
    variants, on_llama = (finalists, []) if study.searches else (study.variants, study.on_llama)
    planned = data_steps(study) + model_steps(study)
    planned += [steps.Search("search.json")] * study.searches
    planned += [step for variant in variants for step in variant_steps(variant)]
    # All variants run on one engine, so that compression is not credited with an engine's speed.
    engine: EngineName = "llama" if study.quantizes_only else "ggml"
    planned += [_evaluation(variant.name, variant.name, engine) for variant in variants]
    planned += [_evaluation(f"{name}-llama", name, "llama") for name in on_llama]
    planned += [step for name in study.settings.baselines for step in _baseline_steps(study, name)]
    return sorted(dict.fromkeys(planned), key=lambda step: isinstance(step, steps.Evaluate))


def data_steps(study: Study) -> list[Step]:
    return [steps.Prepare(f"data/{stem_of(log)}") for log in study.settings.logs[:1]]


def model_steps(study: Study) -> list[Step]:
    """Return the steps that make the dense model, which all variants start from."""
    if study.checkpoint:
        reads_back = is_gguf(Path(study.checkpoint)) and not study.quantizes_only
        return [steps.ReadBack(DENSE)] if reads_back else []
    if _trains_a_teacher(study):
        return [steps.TrainSmall(SMALL), steps.Train(DENSE, SMALL)]
    return [steps.Train(DENSE)]


def variant_steps(variant: Variant) -> list[Step]:
    """Return the steps from the dense model to the variant's GGUF file."""
    planned, source = list[Step](), DENSE
    for count, options in enumerate(variant.compressions, 1):
        output = f"checkpoints/{checkpoint_name(variant.compressions[:count])}"
        planned.append(steps.Compress(output, source, options=options))
        source = output
    return [*planned, steps.Convert(_file(variant.name), source, options=variant.conversion)]


def _baseline_steps(study: Study, name: str) -> list[Step]:
    if name == "small":
        training = [] if study.training.teacher else [steps.TrainSmall(SMALL)]
        conversion = steps.Convert(_file(name), SMALL, options=ConvertOptions(quant="q8_0"))
        return [*training, conversion, _evaluation(name, name, "ggml")]
    if name == "sasrec":
        lists = f"lists/{LISTS[study.protocol.exclude_seen]}"
        return [steps.TrainSasrec("lists"), steps.Evaluate("runs/sasrec", "lists", model=lists)]
    return [steps.Evaluate(f"runs/{name}", model=name)]


def _file(variant: str) -> str:
    return f"gguf/{variant}.gguf"


def _evaluation(row: str, variant: str, engine: EngineName) -> Step:
    return steps.Evaluate(f"runs/{row}", _file(variant), model=_file(variant), engine=engine)


def _trains_a_teacher(study: Study) -> bool:
    if not (base := study.training.base) or study.training.teacher:
        return False
    if isinstance(study.recipe, FineTuneRecipe):
        return study.recipe.teacher
    return CheckpointMetadata.read(Path(base)).provenance["source"] != FROM_SCRATCH
