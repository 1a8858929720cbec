"""The savings of calibration, each against the plain computation."""

import numpy as np
import pytest
import torch

from edge_rec.checkpoint.opening import open_checkpoint
from edge_rec.compression.batches import sample_rows
from edge_rec.compression.calibration import Activations
from edge_rec.compression.grams import GramSum
from edge_rec.distill.examples import IGNORED, Example
from tests.support.models import random_checkpoint


@torch.no_grad()
@pytest.mark.parametrize("family", ["qwen2", "qwen3", "smollm3"])
def test_shared_prefixes_and_unscored_ends_are_saved_without_changing_a_state(
    dataset, tmp_path, family
):
    folder = random_checkpoint(tmp_path, dataset, family, pad_token_id=0, num_hidden_layers=4)
    checkpoint = open_checkpoint(str(folder))
    texts = [[5, 6, 7, 8], [5, 6, 7, 9, 4], [5, 6, 9, 7, 8, 4], [6, 6, 7, 8, 5, 6, 7]]
    samples = [Example(text, [IGNORED, *text[1:-1], IGNORED]) for text in texts]
    stream = Activations(samples, checkpoint, whole=False)
    assert (stream.tokens, len(stream.hidden[0])) == (14, 10)
    for index in range(4):
        stream.advance(checkpoint.block(index))
    model = checkpoint.model().model
    wanted = torch.cat([model(torch.tensor([text])).last_hidden_state[0, :-2] for text in texts])
    np.testing.assert_allclose(checkpoint.final_norm()(stream.before_items()), wanted, atol=1e-4)


def test_a_huge_first_token_does_not_round_the_other_tokens_away():
    rows = torch.randn(300, 200, generator=torch.Generator().manual_seed(0))
    rows[0] *= 1e4
    sums = GramSum(200, rows)
    for part in rows.split(100):
        sums.add_activations(part, torch.full([100], 2.0))
    np.testing.assert_allclose(sums.total(), 4 * rows.double().T @ rows.double(), 0, 0.01)


def test_sampled_rows_count_once_on_average():
    generator, sizes = torch.Generator().manual_seed(0), torch.tensor([50.0, 4, 3, 2, 2, 1, 0])
    counted = torch.zeros(7)
    for _ in range(4000):
        counted.index_add_(0, *sample_rows(sizes, 4, generator))
    np.testing.assert_allclose(counted / 4000, sizes > 0, atol=0.1)
