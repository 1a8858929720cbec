import random
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from edge_rec.checkpoint.locate import locate
from edge_rec.checkpoint.tokenizer import CheckpointTokenizer
from edge_rec.compression.calibration import calibration_samples
from edge_rec.data.dataset import Dataset
from edge_rec.data.lcrec import read_index
from edge_rec.data.shop import generate_shop
from edge_rec.data.split import training_counts
from edge_rec.prompts.encoding import build_prompter
from edge_rec.training.codes import make_codes, residual_clusters
from edge_rec.training.embeddings import cooccurrence_vectors
from edge_rec.training.options import COOCCURRENCE, DEFAULT_EMBEDDER
from edge_rec.training.recipe import Recipe
from tests.support.datasets import tiny_dataset, write_dataset
from tests.support.models import CODES, bpe_tokenizer, train_model, unless_downloadable


def test_each_level_brings_the_code_nearer_to_the_vector():
    vectors = np.random.default_rng(0).normal(size=(400, 6)).astype(np.float32)
    left, errors = vectors.copy(), [1.0]
    for clusters in np.transpose(residual_clusters(vectors, 0)):
        for cluster in set(clusters):
            left[clusters == cluster] -= left[clusters == cluster].mean(axis=0)
        errors.append((left**2).mean())
    assert all(after < 0.6 * before for before, after in pairwise(errors))


def test_items_bought_together_get_like_vectors():
    shop = generate_shop()
    vectors = cooccurrence_vectors(shop, 0)
    nearest = (vectors @ vectors.T - 2 * np.eye(320)).argmax(axis=1)
    assert np.mean(nearest // 40 == np.arange(320) // 40) > 0.9  # Departments are 40 ids long.


def test_codes_from_text_are_distinct_and_group_like_items(cli, tmp_path):
    with unless_downloadable(DEFAULT_EMBEDDER):
        locate(DEFAULT_EMBEDDER)
    result = cli("index", "shop", "--out", tmp_path / "i.json", "--json").json
    codes, titles = read_index(tmp_path / "i.json"), generate_shop().titles
    assert (result["embedder"], len(set(codes.values()))) == (DEFAULT_EMBEDDER, 320)
    mates = [(a, b) for a in codes for b in codes if a < b and codes[a][0] == codes[b][0]]
    assert np.mean([int(a) // 40 == int(b) // 40 for a, b in mates]) > 0.6
    assert set(codes) == set(titles)


def test_items_that_nothing_tells_apart_still_get_codes_of_their_own():
    alike = Dataset("d", {str(n): ("a", f"x{n}", f"y{n}") for n in range(9)})
    codes = make_codes(alike, COOCCURRENCE, 0)
    assert len(set(codes.values())) == len(codes) == 19


@pytest.mark.parametrize("seed", range(4))
def test_no_target_reaches_codes_calibration_popularity_or_training(seed, tmp_path):
    """With every target changed at random, nothing that is learned may change."""
    rng, first = random.Random(seed), tiny_dataset(items=20 + seed, users=30 + 9 * seed)
    changed = {u: (*s[:-2], *rng.choices(first.items, k=2)) for u, s in first.sequences.items()}
    recipe, learned = Recipe(width=32, feed_forward=32, epochs=1), []
    for number, dataset in enumerate((first, replace(first, sequences=changed))):
        dataset = replace(dataset, codes=make_codes(dataset, COOCCURRENCE, seed))
        tokenizer = CheckpointTokenizer(bpe_tokenizer(dataset))
        prompter = build_prompter(CODES.completed("semantic"), dataset, tokenizer, 512)
        train_model(
            dataset,
            tmp_path / str(number),
            prompt=CODES,
            recipe=recipe,
            seed=seed,
        )
        weights = (tmp_path / str(number) / "model.safetensors").read_bytes()
        samples = calibration_samples(prompter, dataset, 16, seed)
        learned.append((dataset.codes, samples, training_counts(dataset), weights))
    assert learned[0] == learned[1]


def test_train_makes_codes_that_then_travel_with_the_model(cli, dataset, tmp_path):
    bare = write_dataset(Dataset("Bare", dataset.sequences), tmp_path / "bare")
    (tmp_path / "r.toml").write_text("width = 128\nfeed_forward = 128\nepochs = 2")
    flags = (
        "--recipe",
        tmp_path / "r.toml",
        "--item-format",
        "semantic",
        "--out",
        tmp_path / "dense",
    )
    assert "they are made, from cooccurrence" in cli("train", "--data", bare, *flags).err
    assert (
        cli("compress", tmp_path / "dense", "--data", bare, "--out", tmp_path / "half").status == 0
    )
    assert (
        cli("convert", tmp_path / "half", "--data", bare, "--out", tmp_path / "m.gguf").status == 0
    )
    assert cli("eval", tmp_path / "m.gguf", "--data", bare, "--out", tmp_path / "r").status == 0
    assert cli("eval", tmp_path / "m.gguf", "--data", "shop", "--out", tmp_path / "r").refused(
        "match"
    )
    assert [file.name for file in bare.iterdir()] == ["Bare.inter.json"]
