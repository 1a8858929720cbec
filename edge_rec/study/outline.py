"""What planning knows of a study's model, which may still have to be trained or read back."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from edge_rec.checkpoint.checkpoint import Checkpoint, prompter_for
from edge_rec.checkpoint.opening import empty_llama, open_checkpoint
from edge_rec.checkpoint.tokenizer import CheckpointTokenizer
from edge_rec.conversion.quantize.mixes import TABLES
from edge_rec.conversion.write.trim import untrimmable_tensor
from edge_rec.core.errors import UserError
from edge_rec.data.dataset import Dataset
from edge_rec.evaluation.protocols.prompts import prompt_for_file, prompt_under
from edge_rec.prompts.encoding import build_prompter
from edge_rec.prompts.options import PromptOptions
from edge_rec.prompts.prompter import Prompter
from edge_rec.runtime.files.bundle import bundle_for
from edge_rec.runtime.files.gguf_file import is_gguf, read_gguf
from edge_rec.runtime.options import Answering, Settings
from edge_rec.runtime.search.free_text import check_writes_lists
from edge_rec.scoring.fit import ScoringFit
from edge_rec.study.study_file import Study
from edge_rec.training.plan import TrainingPlan, plan_training
from edge_rec.training.recipe import Recipe
from edge_rec.training.small_model.scratch import new_tokenizer


@dataclass(frozen=True)
class ModelOutline:
    shape: Checkpoint
    """The model itself or, if it is no checkpoint yet, one of the same size."""
    prompt: PromptOptions
    """The study's prompt options, over those of its named protocol."""
    prompter: Prompter
    """For a model that is still to be trained, only its spec is exact, and not its tokens."""
    answering: Answering
    """How its files answer: the study's protocol, over the model's own record."""
    training: TrainingPlan | None = None
    can_be_trimmed: bool = True
    is_fitted_file: bool = False
    """Whether it is a GGUF file that has its fit of catalogue scoring."""
    stored_fit: ScoringFit = ScoringFit()

    @property
    def has_repeat_term(self) -> bool:
        """Training fits one, and so does the fit of catalogue scoring."""
        is_fitted = bool(self.training) or self.answering.scoring == "catalogue"
        return is_fitted or self.stored_fit.plain.repeats is not None


def outline_of(study: Study, dataset: Dataset) -> ModelOutline:
    if not study.checkpoint:
        return _of_training(study, dataset)
    if is_gguf(Path(study.checkpoint)):
        return _of_file(Path(study.checkpoint), study, dataset)
    dense = open_checkpoint(study.checkpoint, study.training.device)
    protocol, prompt = study.protocol, study.settings.prompt
    if dense.metadata.ranks and not study.own_variants:
        raise UserError(
            f"{dense.name} is factored, so it cannot be compressed again. Name the "
            "model that it was made from, or `convert` and `eval` it."
        )
    if protocol.protocol and not dense.metadata.spec:
        prompt = prompt_under(protocol, prompt, dataset, dense.tokenizer)
    prompter = prompter_for(dense, dataset, prompt)
    if (answering := _answering(study, prompter, dense.metadata.answering)).writes_lists:
        held = answering.search == "held-list"
        check_writes_lists(dense.name, prompter.spec, dense.provenance, held=held)
    return ModelOutline(dense, prompt, prompter, answering, stored_fit=dense.metadata.fit)


def _answering(study: Study, prompter: Prompter, recorded: Settings) -> Answering:
    return study.protocol.answering(recorded, titles=prompter.spec.item_format == "title")


def _of_file(path: Path, study: Study, dataset: Dataset) -> ModelOutline:
    file = read_gguf(path)
    prompt = prompt_for_file(file, study.protocol, study.settings.prompt, dataset)
    bundle = bundle_for(file, dataset, prompt)
    prompter, answering = bundle.prompter, _answering(study, bundle.prompter, bundle.answering)
    shapes = {name: tensor.shape for name, tensor in file.tensors.items()}
    in_blocks = [name for name in shapes if name.startswith("blk.")]
    blocks = len({name.split(".")[1] for name in in_blocks})
    each_block = sum(math.prod(shapes[name]) for name in in_blocks) // blocks
    vocabulary, width = shapes[TABLES[0]]
    feed_forward = max(1, (each_block - 4 * width**2) // (3 * width))
    shape = empty_llama(blocks, width, feed_forward, vocabulary, study.training.device)
    trims = not untrimmable_tensor(shapes)
    return ModelOutline(
        shape, prompt, prompter, answering, None, trims, bundle.fit.has_priors, bundle.fit
    )


def _of_training(study: Study, dataset: Dataset) -> ModelOutline:
    plan = plan_training(dataset, study.settings.prompt, study.training, study.recipe)
    dataset, small = plan.dataset, plan.recipe if isinstance(plan.recipe, Recipe) else Recipe()
    if plan.makes_codes:  # Any codes of the usual length give as many tokens.
        codes = {
            item: tuple(f"<{level}_{n // 256**place % 256}>" for place, level in enumerate("abcd"))
            for n, item in enumerate(dataset.items)
        }
        dataset = replace(dataset, codes=codes)
    tokenizer = new_tokenizer(plan.spec, dataset, small.vocabulary)
    sizes = small.layers, small.width, small.feed_forward, len(tokenizer)
    shape = plan.base or empty_llama(*sizes, study.training.device)
    context = plan.base.context if plan.base else small.context
    prompter = build_prompter(plan.spec, dataset, CheckpointTokenizer(tokenizer), context)
    answering = _answering(study, prompter, plan.answering)
    return ModelOutline(shape, study.settings.prompt, prompter, answering, plan)
