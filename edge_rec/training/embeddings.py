"""A vector for each item, from its text or from its neighbours in users' histories."""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from sklearn.utils.extmath import randomized_svd
from transformers import AutoModel, AutoTokenizer
from transformers.utils import logging as transformers_logging

from edge_rec.checkpoint.locate import locate
from edge_rec.core import progress
from edge_rec.core.errors import UserError
from edge_rec.core.machine import default_threads
from edge_rec.core.reading import read_json_object
from edge_rec.data.dataset import Dataset
from edge_rec.data.split import training_part

Vectors = NDArray[np.float32]

_LONGEST_TEXT = 128
_BATCH = 64
_WINDOW = 3
_DIMENSIONS = 64


def unit_length(vectors: Vectors) -> Vectors:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-9)


@torch.no_grad()
def text_vectors(texts: list[str], embedder: str) -> Vectors:
    """Embed the texts, pooled as the model's settings say, and otherwise by the mean."""
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    torch.set_num_threads(default_threads())
    folder = locate(embedder)
    pooling = folder / "1_Pooling" / "config.json"
    by_first = pooling.exists() and read_json_object(pooling).get("pooling_mode_cls_token")
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder)
        model = AutoModel.from_pretrained(folder, dtype=torch.float32).eval()
    except Exception as error:  # transformers raises whatever the faulty file leads to.
        raise UserError(f"Cannot load the embedder {embedder}: {error}") from error
    if model.config.is_encoder_decoder or tokenizer.pad_token is None:
        raise UserError(f"{embedder} is not a text encoder such as sentence-transformers makes.")
    order, pooled = np.argsort([len(text) for text in texts], kind="stable"), []
    with progress.task("Embedding the items' texts", len(texts), "items") as update:
        for start in range(0, len(texts), _BATCH):
            batch = tokenizer(
                [texts[number] for number in order[start : start + _BATCH]],
                padding=True,
                truncation=True,
                max_length=_LONGEST_TEXT,
                return_tensors="pt",
            )
            hidden = model(**batch).last_hidden_state * batch["attention_mask"][..., None]
            pooled.append(hidden[:, 0] if by_first else hidden.sum(1))
            update(start + len(hidden), "")
    return unit_length(torch.cat(pooled).numpy()[order.argsort()])


def cooccurrence_vectors(dataset: Dataset, seed: int) -> Vectors:
    """Return the leading singular vectors of the items' positive mutual information."""
    number = {item: place for place, item in enumerate(dataset.items)}
    sequences = training_part(dataset).values()
    items = np.array([number[item] for sequence in sequences for item in sequence], np.int64)
    users = np.arange(len(sequences)).repeat([len(sequence) for sequence in sequences])
    near = sparse.csr_array((len(number), len(number)))
    for gap in range(1, _WINDOW + 1):
        same = users[gap:] == users[:-gap]
        pairs = items[gap:][same], items[:-gap][same]
        near += sparse.csr_array((np.full(same.sum(), 1 / gap), pairs), near.shape)
    counts = (near + near.T).tocoo()
    totals = counts.sum(axis=1)
    information = np.log(counts.data * totals.sum() / (totals[counts.row] * totals[counts.col]))
    # Weighted by the evidence, or pairs of rare items that met once would lead.
    counts.data = information.clip(0) * np.sqrt(counts.data)
    rank = min(_DIMENSIONS, len(number))
    left, sigma, _ = randomized_svd(counts.tocsr(), rank, random_state=seed)
    return unit_length((left * np.sqrt(sigma)).astype(np.float32))
