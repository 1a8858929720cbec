import random
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch

from edge_rec.checkpoint.checkpoint import prompter_for
from edge_rec.checkpoint.opening import open_checkpoint
from edge_rec.core import progress
from edge_rec.core.errors import UserError
from edge_rec.core.reading import file_digest
from edge_rec.data.dataset import Dataset
from edge_rec.data.split import held_out
from edge_rec.distill import loop
from edge_rec.distill.examples import sequence_examples
from edge_rec.distill.objectives.objective import ndcg_error
from edge_rec.distill.teachers.ranker import sampled_softmax
from edge_rec.distill.teachers.ranker.model import answers
from edge_rec.prompts.options import PromptOptions
from edge_rec.training.recipe import RankerRecipe, Recipe, built_in
from tests.support.datasets import write_dataset
from tests.support.models import factor, to_gguf, train_model
from tests.support.oracles import load_with_transformers, serve

RECIPE = built_in("atomic").model_copy(
    update={"layers": 1, "width": 96, "heads": 3, "feed_forward": 64, "epochs": 4}
    | {"ranker": RankerRecipe(width=32, epochs=4)}
)


def clubs(draw):
    """A user buys six of one club's ten items, in no order. So the seen ones look likeliest."""
    rng = random.Random(0)
    bought = {f"u{n}": draw(rng, [f"{n % 8}-{i}" for i in range(10)]) for n in range(400)}
    codes = {i: (f"<a_{i[0]}>", f"<b_{i[2]}>") for some in bought.values() for i in some}
    return Dataset("Clubs", {user: tuple(some) for user, some in bought.items()}, {}, {}, codes)


@pytest.fixture(scope="module")
def once():
    return clubs(lambda rng, club: rng.sample(club, 6))


@pytest.fixture(scope="module")
def trained(once, shared):
    train_model(once, shared / "atomic", prompt=PromptOptions(), recipe=RECIPE)
    return shared / "atomic"


def shares_of_top_three(path, dataset, **options):
    """Of the listed items, those of the user's club, and those that the user has."""
    with serve(path, k=3, **options) as recommender:
        found = [
            (item.id[0] == case.target[0], item.id in case.history)
            for case in held_out(dataset, "valid", 100)
            for item in recommender.rank(case.history).items
        ]
    return np.mean(found, 0)


@pytest.mark.parametrize("engine", ["llama", "ggml"])
def test_the_folded_model_lists_the_unseen_items_of_the_club(trained, once, tmp_path, engine):
    path = to_gguf(trained, once, tmp_path / "m.gguf", prompt=PromptOptions())
    of_the_club, seen = shares_of_top_three(path, once, engine=engine)
    assert of_the_club > 0.95 and seen < 0.05  # Four in ten of the club's items are seen.


@pytest.mark.parametrize(
    "asked", [{}, {"template": "Had {history}. Next: ", "separator": ", ", "terminator": "."}]
)
def test_a_semantic_model_learns_the_clubs_from_its_teacher(once, tmp_path, asked):
    recipe = Recipe(width=64, feed_forward=128, heads=2, epochs=3, dropout=0, ranker=RECIPE.ranker)
    train_model(once, tmp_path / "c", prompt=PromptOptions(**asked), recipe=recipe)
    path = to_gguf(tmp_path / "c", once, tmp_path / "m.gguf", prompt=PromptOptions())
    assert shares_of_top_three(path, once)[0] > 0.95


def test_it_can_be_factored(trained, once, tmp_path):
    smaller = factor(trained, once, tmp_path / "c", keep=0.8, prompt=PromptOptions())
    path = to_gguf(smaller, once, tmp_path / "m.gguf", prompt=PromptOptions())
    assert shares_of_top_three(path, once)[0] > 0.9


def test_transformers_finds_the_validation_loss_that_training_did(trained, once):
    checkpoint, model = open_checkpoint(str(trained)), load_with_transformers(trained)
    prompter = prompter_for(checkpoint, once, PromptOptions())
    losses, catalog = [], prompter.catalog
    for case in held_out(once, "valid"):
        prompt = torch.tensor([prompter.prompt(catalog.numbers(case.history)).tokens])
        [answer] = catalog.paths[catalog.number_of[case.target]]
        logits = model(prompt).logits[0, -1].index_fill(0, prompt[0, 1:], -99)  # Nobody repeats.
        losses.append(-logits.log_softmax(0)[answer].item())
    told = checkpoint.provenance["training"]["validation_loss"]
    assert checkpoint.tied and told == pytest.approx(np.mean(losses), abs=1e-3)


def test_seen_items_stay_in_the_running_where_users_repeat(tmp_path, monkeypatch):
    monkeypatch.setattr("edge_rec.distill.job._FEWEST_STEPS", 16)
    again = clubs(lambda rng, club: rng.sample(club, 2) * 3)
    request = PromptOptions(template="Bought: {history}, ", separator=", ")
    train_model(again, tmp_path / "c", prompt=request, recipe=RECIPE)
    path = to_gguf(tmp_path / "c", again, tmp_path / "m.gguf", prompt=PromptOptions())
    assert shares_of_top_three(path, again)[1] > 0.4  # A user has two items, so 2/3 at most.


def test_a_customers_staples_are_listed_though_no_prompt_holds_them(tmp_path, monkeypatch):
    monkeypatch.setattr("edge_rec.distill.job._FEWEST_STEPS", 4)
    rng, items, sequences = random.Random(0), [*map(str, range(200))], {}
    for user in range(120):
        staples = rng.sample(items, 3)
        sequences[f"u{user}"] = (*staples * 3, *rng.sample(items, 5), *rng.sample(staples, 2))
    shop = Dataset("Staples", sequences, {}, {}, {})
    train_model(shop, tmp_path / "c", prompt=PromptOptions(history=3), recipe=RECIPE)
    with serve(
        to_gguf(tmp_path / "c", shop, tmp_path / "m.gguf", prompt=PromptOptions()), k=3
    ) as served:
        cases = held_out(shop, "test")
        hits = [
            case.target in [item.id for item in served.rank(case.history).items] for case in cases
        ]
    assert np.mean(hits) > 0.9


@pytest.mark.parametrize(
    ("item_format", "stage"),
    [
        ("atomic", "Training the ranker"),
        ("atomic", "Learning from the teacher"),
        ("semantic", "Learning from the teacher"),
    ],
)
def test_a_stopped_run_resumes_in_its_stage(once, tmp_path, monkeypatch, item_format, stage):
    few = replace(once, sequences=dict(list(once.sequences.items())[:6]))
    changes = {"epochs": 1, "dropout": 0.1, "ranker": RankerRecipe(width=32, epochs=2)}
    changes["item_format"] = item_format
    steps = []

    @contextmanager
    def stopping_once(title, total, unit):
        def update(done, note):
            steps.append((title, done))
            if [step[0] for step in steps].count(stage) == 3 and title == stage:
                raise KeyboardInterrupt

        yield update

    def run(name, **asked):
        recipe = RECIPE.model_copy(update=changes | asked)
        train_model(few, tmp_path / name, prompt=PromptOptions(), recipe=recipe)
        return file_digest(tmp_path / name / "model.safetensors")

    unbroken = run("unbroken")
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_SAVES", 0)
    with progress.shown_on(stopping_once):
        with pytest.raises(KeyboardInterrupt):
            run("broken")
        with pytest.raises(UserError, match="other settings"):
            run("broken", ranker=None)
        assert run("broken") == unbroken
    assert len(set(steps)) == len(steps)


def test_an_epoch_is_judged_by_its_ranks_and_a_diverged_one_never_wins():
    logits, labels = torch.tensor([[3.0, 1, 2], [3, 1, 2]]), torch.tensor([0, 1])
    assert ndcg_error(logits, labels).item() == pytest.approx(0 + 1 - 1 / np.log2(1 + 3))
    assert ndcg_error(logits * torch.nan, labels).isnan()


@pytest.fixture
def prompter(trained, once):
    return prompter_for(open_checkpoint(str(trained)), once, PromptOptions())


def test_later_items_are_lesser_answers_and_earlier_ones_are_seen(prompter):
    examples = sequence_examples(prompter, [[5, 6, 7, 8], [1, 2]], random.Random(0))
    softmax = sampled_softmax.SampledSoftmax(prompter, 400)
    batch, item = softmax.batch(examples, None), softmax.item_tokens.tolist()
    found = [
        {item.index(t): w for t, w in zip(*row, strict=True) if w}
        for row in zip(*(part.tolist() for part in answers(batch)), strict=True)
    ]
    wanted = [{6: 1 / 1.8, 7: 0.5 / 1.8, 8: 0.3 / 1.8}, {7: 2 / 3, 8: 1 / 3}, {8: 1}, {2: 1}]
    assert found == [pytest.approx(row) for row in wanted]
    seen = [{item.index(t) for t in row if t in item} for row in batch.seen.tolist()]
    assert seen == [{5}, {5, 6}, {5, 6, 7}, {1}]


def test_a_sample_of_the_items_stands_for_them_all(prompter, monkeypatch):
    monkeypatch.setattr(sampled_softmax, "_NEGATIVES", 80)
    softmax, rng = sampled_softmax.SampledSoftmax(prompter, 400), np.random.default_rng(0)
    popularity = prompter.catalog.popularity / prompter.catalog.popularity.sum()
    counted = []
    for _ in range(300):
        drawn = rng.choice(80, (4, 4), p=popularity).tolist()
        batch = softmax.batch(sequence_examples(prompter, drawn, random.Random(0)), rng)
        assert len(batch.ids) < 150
        counted.append(torch.exp(batch.offsets)[softmax.is_item[batch.ids]].sum())
    assert np.mean(counted) == pytest.approx(80, rel=0.05)


@pytest.mark.parametrize(
    ("lines", "flags", "cause"),
    [
        ("tied_head = true\n[ranker]\nwidth = 64", ["--item-format", "title"], "not titles"),
        ("[ranker]\nwidth = 64", ["--item-format", "atomic"], "tied_head"),
        ("tied_head = true\n[ranker]\nwidth = 256", ["--item-format", "atomic"], "under its width"),
        ("[ranker]\nwidth = 48", [], "multiple of 32"),
        ("tied_head = true\n[ranker]\nwidth = 96", ["--item-format", "atomic"], "multiple of 64"),
    ],
)
def test_a_ranker_that_does_not_fit_is_refused(cli, data, tmp_path, lines, flags, cause):
    (tmp_path / "r.toml").write_text(lines)
    flags = ["--recipe", tmp_path / "r.toml", "--out", tmp_path / "c", *flags]
    assert cli("train", "--data", data, *flags).refused(cause)


def test_sasrec_joins_a_study_and_its_pack(cli, trained, once, tmp_path):
    data = write_dataset(replace(once, titles=dict.fromkeys(once.items, "x")), tmp_path / "data")
    (tmp_path / "v.toml").write_text("[[variant]]")
    (tmp_path / "s.toml").write_text(
        f'data = "{data}"\nvariants = "v.toml"\nalso_on_llama = []\nrounds = 0\n'
        f'baselines = ["sasrec"]\n[model]\ncheckpoint = "{trained}"\n'
        "[protocol]\nusers = 100\nexclude_seen = true"
    )
    cli("run", tmp_path / "s.toml", "--out", tmp_path / "o", "--pack", tmp_path / "pack")
    found = cli("run", tmp_path / "pack", "--out", tmp_path / "runs", "--json").json
    assert "The sasrec-unseen baseline" in str(found["verdict"])
    row = found["runs"][1]
    # Five of the club's items are unseen. With the seen ones left in, half would miss.
    assert (row["name"], row["users"]) == ("sasrec", 100) and row["metrics"]["HR@5"] > 0.9
    kept = cli("score", tmp_path / "o/lists/sasrec.jsonl", "--data", data, "--json").json
    assert kept["metrics"]["HR@5"] < 0.8 < kept["metrics"]["HR@10"]
    fair, unseen = (tmp_path / f"o/lists/sasrec-{name}.jsonl" for name in ("fair", "unseen"))
    assert fair.read_text() == unseen.read_text()
