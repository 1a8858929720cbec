"""How a checkpoint is prompted with a dataset."""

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
    spec = card.spec or natural_spec(request, dataset, checkpoint.tokenizer)
    prompter = build_prompter(spec, dataset, checkpoint.tokenizer, config.max_position_embeddings)
    window = getattr(config, "sliding_window", None)
    if window and window < prompter.longest_sequence:
        raise UserError(
            f"{checkpoint.name} attends over a sliding window of {window} tokens, and a prompt "
            f"with its answer can take {prompter.longest_sequence}. The engines attend to every "
            "token, which would be another model. Lower --history."
        )
    return prompter
