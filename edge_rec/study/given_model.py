"""Adapts a study to a model that it is given, and does not train."""

import logging
from dataclasses import replace
from pathlib import Path

from edge_rec.checkpoint.opening import open_checkpoint
from edge_rec.conversion.read_back.layout import obstacle_to_compressing
from edge_rec.core.errors import UserError
from edge_rec.data.dataset import Dataset
from edge_rec.evaluation.protocols.prompts import prompt_for_file, prompt_under
from edge_rec.runtime.files.gguf_file import is_gguf, read_gguf
from edge_rec.study.study_file import Study

log = logging.getLogger(__name__)

_USERS = 200


def with_quantizations_alone(study: Study) -> Study:
    """Keep the variants that need no checkpoint, for a file that only llama.cpp runs."""
    obstacle = obstacle_to_compressing(read_gguf(Path(str(study.checkpoint))))
    said = f"SVD is not available for a model with {obstacle}, and neither is calibrated rounding."
    kept = [v for v in study.variants if not v.compression and v.conversion.rounding == "nearest"]
    if not kept:
        raise UserError(f"{said} Give the study a dense variant.")
    log.warning("%s This compares %s.", said, ", ".join(variant.name for variant in kept))
    settings = study.settings
    if study.scales_to_model and not settings.protocol.users:
        log.info("Using up to %d users (--users).", _USERS)
        settings = settings.model_copy(update={"protocol": settings.protocol.replace(users=_USERS)})
    return replace(study, settings=settings, variants=kept, on_llama=[], scales_to_model=False)


def with_protocol_prompt(study: Study, dataset: Dataset) -> Study:
    """Give a model that has no prompt yet the history and the terminator of the named protocol."""
    protocol, prompt, model = study.protocol, study.settings.prompt, study.checkpoint
    if not model or not protocol.protocol:
        return study
    if is_gguf(Path(model)):
        prompt = prompt_for_file(read_gguf(Path(model)), protocol, prompt, dataset)
    elif not (checkpoint := open_checkpoint(model)).metadata.spec:
        prompt = prompt_under(protocol, prompt, dataset, checkpoint.tokenizer)
    return replace(study, settings=study.settings.model_copy(update={"prompt": prompt}))
