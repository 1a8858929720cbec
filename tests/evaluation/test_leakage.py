"""A model is refused wherever another split of its log had the targets in its training part."""

import random
from datetime import date, timedelta

import pytest

from edge_rec.core.errors import UserError
from edge_rec.data.sources import load_dataset
from edge_rec.data.split import held_out, training_part
from edge_rec.evaluation.leakage import latest_items, refuse_leaked_targets
from edge_rec.prompts.options import PromptOptions
from edge_rec.training.recipe import Recipe
from tests.support.models import to_gguf, train_model


@pytest.fixture
def prepared(cli, tmp_path):
    def made(hold_out, seed=0):
        rng, rows = random.Random(seed), ["user,item,date"]
        for user in range(120):
            items = iter(rng.sample(range(40), 40))
            for day in sorted(rng.sample(range(360), 7)):
                when = date(2020, 1, 1) + timedelta(day)
                rows += [f"{user},{next(items)},{when}" for _ in range(rng.randint(1, 3))]
        (log := tmp_path / "log.csv").write_text("\n".join(rows))
        out = tmp_path / f"{seed}-{hold_out}"
        assert cli("prepare", log, "--hold-out", hold_out, "--out", out).status == 0
        return load_dataset(str(out)), out

    return made


def is_refused(trained_on, evaluated_on):
    provenance = {
        "sequences": trained_on.sequences_digest,
        "latest_items": latest_items(trained_on),
    }
    try:
        refuse_leaked_targets("m.gguf", provenance, evaluated_on, "test")
    except UserError:
        return True
    return False


def test_exactly_the_pairs_of_splits_that_leak_are_refused(prepared):
    splits = [prepared(how)[0] for how in ("item", "order", "2020-08-01", "2020-11-01")]
    outcomes = set()
    for trained_on in splits:
        learned = training_part(trained_on)
        for other in splits:  # No user has an item twice.
            leaks = any(
                set(c.targets) & set(learned.get(c.user, ())) for c in held_out(other, "test")
            )
            assert is_refused(trained_on, other) == leaks, (trained_on.name, other.name)
            outcomes.add((trained_on is other, leaks))
    assert outcomes == {(True, False), (False, False), (False, True)}


def test_another_log_with_the_same_ids_is_not_refused(prepared):
    own = prepared("item")[0]
    assert not any(is_refused(own, prepared("item", seed)[0]) for seed in range(1, 6))


def test_a_model_of_the_last_items_is_refused_on_a_date_of_the_same_log(cli, prepared, tmp_path):
    (by_item, own), (_, by_date) = prepared("item"), prepared("2020-08-01")
    prompt, recipe = PromptOptions(item_format="atomic"), Recipe(width=32, layers=1, epochs=1)
    train_model(by_item, tmp_path / "model", prompt=prompt, recipe=recipe)
    model = to_gguf(tmp_path / "model", by_item, tmp_path / "m.gguf", prompt=prompt)
    command = ("eval", model, "--users", 2, "--out", tmp_path / "run", "--data")
    assert cli(*command, by_date).refused("trained on test targets", "--hold-out")
    assert not (tmp_path / "run").exists() and cli(*command, own).status == 0
