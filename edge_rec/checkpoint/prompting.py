"""How a checkpoint is prompted with a dataset."""

from dataclasses import replace

from edge_rec.checkpoint.checkpoint import Checkpoint
from edge_rec.core.errors import UserError
from edge_rec.data.dataset import Dataset
from edge_rec.prompts.encoding import build_prompter, natural_spec
from edge_rec.prompts.items import check_catalog
from edge_rec.prompts.prompter import Prompter
from edge_rec.prompts.spec import SpecRequest


def prompter_for(checkpoint: Checkpoint, dataset: Dataset, request: SpecRequest) -> Prompter:
    """The checkpoint's own spec if it has one, which `request` and `dataset` must then match."""
    card, config = checkpoint.card, checkpoint.config
    if card.spec and card.catalog:
        request.check(card.spec, checkpoint.name)
        check_catalog(dataset, card.spec, card.catalog, checkpoint.name)
    dataset = checkpoint.with_own_codes(dataset)
    spec = card.spec or natural_spec(request, dataset, checkpoint.tokenizer)
    prompter = build_prompter(spec, dataset, checkpoint.tokenizer, config.max_position_embeddings)
    if checkpoint.context < prompter.longest_sequence:
        raise UserError(
            f"{checkpoint.name} has a sliding window of {checkpoint.context} tokens, and a prompt "
            f"with its answer can take {prompter.longest_sequence}. The engines attend to every "
            "token, which would be another model. Lower --history."
        )
    return replace(prompter, context=checkpoint.context)
