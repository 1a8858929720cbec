from dataclasses import replace

import numpy as np

from edge_rec.checkpoint.checkpoint import prompter_for
from edge_rec.checkpoint.opening import open_checkpoint
from edge_rec.prompts.items import fingerprint
from edge_rec.prompts.options import PromptOptions
from edge_rec.scoring.fit import ScoringFit


def test_a_checkpoint_that_was_fitted_to_split_characters_keeps_them(dense, dataset):
    """Each title is two characters of three byte tokens, and differs in its third token."""
    titles = {item: chr(0x4E00 + n) + "盐" for n, item in enumerate(dataset.items)}
    shop, asked = replace(dataset, titles=titles), PromptOptions(title_tokens=4)
    checkpoint = open_checkpoint(str(dense))
    whole = prompter_for(checkpoint, shop, asked)
    end = len(whole.pieces.terminator)
    assert whole.longest_path == 6 + end
    fit = ScoringFit(1.0, np.zeros(len(titles) * (4 + end), np.int64))
    stored = replace(
        checkpoint.metadata, spec=whole.spec, catalog=fingerprint(shop, whole.spec), fit=fit
    )
    checkpoint.__dict__["metadata"] = stored
    assert prompter_for(checkpoint, shop, PromptOptions()).longest_path == 4 + end
