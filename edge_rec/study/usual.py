"""The study that `run` makes when it is given a model, a dataset or a log, and no study."""

from dataclasses import replace
from pathlib import Path

from edge_rec.core.errors import UserError
from edge_rec.data.raw.options import PrepareOptions
from edge_rec.evaluation.options import FEWEST_ROUNDS, EvalProtocol
from edge_rec.prompts.options import PromptOptions
from edge_rec.runtime.files.gguf_file import is_gguf
from edge_rec.study.study_file import (
    BudgetTable,
    ModelTable,
    Study,
    StudyFile,
    checked_study,
    stem_of,
)


def usual_study(
    sources: list[Path],
    data: str | None,
    index: Path | None,
    minutes: float | None,
    all_data: bool,
    preparation: PrepareOptions,
    prompt: PromptOptions,
    protocol: EvalProtocol,
) -> tuple[Study, str]:
    """Return the study for these flags of `run`, and a name for its output folder."""
    source, name = sources[0], stem_of(sources[0])
    is_model = is_gguf(source) or any(
        (source / f"{kind}config.json").exists() for kind in ("", "adapter_")
    )
    model = ModelTable.from_flags({"minutes": minutes, "all_data": all_data})
    if source.is_file() and not is_model:
        if data:
            raise UserError(f"With --data, name a model. {source} is not a GGUF file.")
        settings = StudyFile(log=sources, prepare=preparation, model=model)
        name = f"{source.resolve().parent.name}-{name}"  # Many logs are called ratings.csv.
    elif preparation != PrepareOptions():
        raise UserError(f"Those flags are for a raw log, and {source} is not a file of one.")
    elif data:
        if all_data:
            raise UserError("A MODEL is used as it is. --all-data is for one that `run` trains.")
        settings = StudyFile(
            data=data, model=ModelTable(checkpoint=str(source)), rounds=FEWEST_ROUNDS
        )
        name = f"{source.resolve().name.removesuffix('.gguf')}-{Path(data).resolve().name}"
    elif is_model:
        raise UserError(f"{source} is a model. Name its dataset with --data.")
    else:
        settings, name = StudyFile(data=str(source), model=model), source.resolve().name
    given = {
        "index": index,
        "prompt": prompt,
        "protocol": protocol,
        "budgets": BudgetTable(minutes=minutes),
    }
    return replace(
        checked_study(settings.model_copy(update=given)), scales_to_model=bool(data)
    ), name
