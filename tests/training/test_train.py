import random
from contextlib import contextmanager
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch

from edge_rec.checkpoint.checkpoint import prompter_for
from edge_rec.checkpoint.opening import open_checkpoint
from edge_rec.core import progress
from edge_rec.data.split import held_out
from edge_rec.distill import loop
from edge_rec.distill.examples import sequence_examples
from edge_rec.distill.muon import orthogonalise
from edge_rec.training.recipe import Recipe, built_in
from tests.support.models import (
    CODES,
    TITLES,
    hit_rate_at_three,
    random_checkpoint,
    train_model,
)
from tests.support.oracles import brute_force, load_with_transformers, log_share


def weights(folder):
    return load_with_transformers(folder).state_dict()


def same(first, second):
    return all(torch.equal(tensor, second[name]) for name, tensor in first.items())


@pytest.mark.parametrize("trained", ["trained_on_codes", "trained_on_titles"])
def test_a_model_learns_the_habit_in_the_data(request, trained, dataset, tmp_path):
    assert hit_rate_at_three(request.getfixturevalue(trained), dataset, tmp_path / "m") > 0.7


def test_the_saved_epoch_has_the_validation_loss_reported(trained_on_codes, dataset):
    checkpoint, model = (
        open_checkpoint(str(trained_on_codes)),
        load_with_transformers(trained_on_codes),
    )
    prompter, told = prompter_for(checkpoint, dataset, CODES), checkpoint.provenance["training"]
    losses = [
        log_share(prompter.catalog, int(c.target))
        - brute_force(model, prompter, c.history)[c.target]
        for c in held_out(dataset, "valid")
    ]
    assert told["validation_loss"] == pytest.approx(np.mean(losses), abs=1e-3)
    assert told["chosen_epoch"] < told["epochs"] == 25


def test_the_seed_decides_the_weights(dataset, small_recipe, tmp_path):
    recipe = small_recipe.model_copy(update={"epochs": 1, "dropout": 0.1})
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        train_model(dataset, tmp_path / name, prompt=CODES, recipe=recipe, seed=seed)
    assert same(weights(tmp_path / "a"), weights(tmp_path / "b"))
    assert not same(weights(tmp_path / "a"), weights(tmp_path / "c"))


def test_every_item_of_a_long_sequence_is_taught(dense, dataset):
    prompter = prompter_for(open_checkpoint(str(dense)), dataset, TITLES.replace(history=4))
    examples = sequence_examples(prompter, [range(9, 20)], random.Random(0))
    windows = [range(15, 20), range(11, 16), range(9, 12)]
    assert [[t for t in example.labels if t >= 0] for example in examples] == [
        [token for item in window for token in prompter.catalog.paths[item]] for window in windows
    ]


def test_the_clock_ends_a_run_that_has_too_many_epochs(cli, data, tmp_path):
    (tmp_path / "r.toml").write_text("width = 32\nfeed_forward = 32\nepochs = 1000000000")
    flags = ("--recipe", tmp_path / "r.toml", "--minutes", 0.05, "--out", tmp_path / "c", "--json")
    assert 0 < cli("train", "--data", data, *flags).json["epochs"] < 1e9
    assert load_with_transformers(tmp_path / "c").config.hidden_size == 32


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_stopped_run_resumes_to_the_same_weights(
    dataset, small_recipe, tmp_path, monkeypatch, optimizer
):
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_SAVES", 0)
    recipe = small_recipe.model_copy(update={"epochs": 3, "dropout": 0.1, "optimizer": optimizer})
    shown = []

    @contextmanager
    def stopping_half_way(title, total, unit):
        def update(done, note):
            shown.extend([done] * (title == "Training"))
            if title == "Training" and done > 50 and sum(share > 50 for share in shown) == 1:
                raise KeyboardInterrupt

        yield update

    def run(name):
        train_model(dataset, tmp_path / name, prompt=CODES, recipe=recipe)

    with progress.shown_on(stopping_half_way):
        with pytest.raises(KeyboardInterrupt):
            run("broken")
        assert [path.name for path in tmp_path.iterdir()] == ["broken.resume"]
        run("broken")
    assert shown == sorted(set(shown))
    run("unbroken")
    assert same(weights(tmp_path / "broken"), weights(tmp_path / "unbroken"))


@pytest.mark.parametrize(
    ("item_format", "how"),
    [
        ("title", "lora_rank = 16"),
        *product(["semantic", "atomic"], ["", "lora_rank = 16"]),
        ("atomic", 'lora_rank = 16\nprecision = "bfloat16"'),
    ],
)
def test_fine_tuning_learns_in_each_format(cli, dense, dataset, data, tmp_path, item_format, how):
    epochs = 12 if how or item_format != "atomic" else 40  # Its tokens are all new to the model.
    schedule = f"epochs = {epochs}\nlearning_rate = 5e-3\nbatch_tokens = 256"
    (tmp_path / "r.toml").write_text(f"{schedule}\n{how}")
    flags = ("--base", dense, "--recipe", tmp_path / "r.toml", "--item-format", item_format)
    assert cli("train", "--data", data, *flags, "--out", tmp_path / "c").status == 0
    assert hit_rate_at_three(tmp_path / "c", dataset, tmp_path / "m.gguf") > 0.5
    before, after = weights(dense), weights(tmp_path / "c")
    norm = "model.norm.weight"
    assert torch.equal(before[norm].bfloat16(), after[norm].bfloat16()) == bool(how)


def test_next_token_tuning_keeps_a_tied_head_tied(cli, dataset, data, tmp_path):
    base = random_checkpoint(
        tmp_path / "base", dataset, "qwen3", tie_word_embeddings=True, head_dim=16
    )
    (tmp_path / "r.toml").write_text("lora_rank = 4")
    flags = (
        "--base",
        base,
        "--recipe",
        tmp_path / "r.toml",
        "--item-format",
        "atomic",
        "--out",
        tmp_path / "c",
    )
    assert cli("train", "--data", data, *flags).status == 0
    tuned = open_checkpoint(str(tmp_path / "c"))
    assert tuned.tied
    assert tuned.config.vocab_size == open_checkpoint(str(base)).config.vocab_size + 30


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has the device")
def test_a_missing_device_is_named(cli, data, tmp_path):
    assert cli("train", "--data", data, "--device", "cuda", "--out", tmp_path).refused("no cuda")


def test_a_muon_step_is_near_the_polar_factor():
    matrix = torch.randn(48, 16, generator=torch.Generator().manual_seed(0))
    u, _, vt = torch.linalg.svd(matrix, full_matrices=False)
    assert torch.linalg.matrix_norm(orthogonalise(matrix) - u @ vt, 2) < 0.35


@pytest.mark.parametrize("name", ["semantic-taught", "atomic-small"])
def test_the_built_in_recipe_is_the_one_under_models(name):
    shipped = Recipe.read(Path(__file__).parents[2] / "models" / f"{name}.toml")
    assert shipped == built_in(shipped.item_format)


def test_a_log_beyond_the_time_is_sampled_and_the_model_says_it_hardly_trained(
    cli, data, tmp_path, monkeypatch
):
    monkeypatch.setattr("edge_rec.training.train._MOST_ITEMS_A_SECOND", 1e-4)
    (tmp_path / "r.toml").write_text("epochs = 2\nwidth = 32")
    outcome = cli(
        "train", "--data", data, "--recipe", tmp_path / "r.toml", "--out", tmp_path / "c", "--json"
    )
    assert outcome.json["epochs"] < 0.2 and "has hardly trained" in outcome.err
