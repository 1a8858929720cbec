"""Training on all the data, and catching up with a later export."""

from dataclasses import replace

import pytest
import torch

from edge_rec.checkpoint.metadata import trained_codes
from edge_rec.checkpoint.opening import open_checkpoint
from edge_rec.data.all_data import with_everything
from edge_rec.data.dataset import Dataset, HeldOut, numbered
from edge_rec.data.sources import load_dataset
from edge_rec.data.split import training_part
from edge_rec.distill.examples import IGNORED, Example
from edge_rec.distill.objectives.soft_targets import SoftTargets
from edge_rec.distill.teachers.base_model import BaseModelTeacher
from edge_rec.prompts.options import PromptOptions
from edge_rec.training.options import TrainOptions
from edge_rec.training.plan import plan_training
from tests.support.datasets import without_items, write_dataset
from tests.support.models import random_model, train_model

RECIPE = "width = 64\nfeed_forward = 64\nlayers = 1\nepochs = 12\nbatch_tokens = 128\ndropout = 0"


def test_listed_cases_join_the_training_part_once():
    valid, test = numbered([("a", "12", "34")]), numbered([("a", "12345", "69"), ("b", "1", "2")])
    dataset = Dataset(
        "d",
        {"a": ("1", "2"), "c": ("6",)},
        held_out=HeldOut("2024-01-01", {"valid": valid, "test": test}),
    )
    whole = with_everything(dataset)
    assert training_part(whole) == {"a": tuple("123456"), "b": ("1", "2"), "c": ("6",)}
    assert whole.items == dataset.items


def test_a_study_refits_on_the_newest_items_and_eval_refuses_them(cli, dataset, tmp_path):
    """Every user's last item is 29, which nothing else in the data leads to."""
    sequences = {
        user: (*items, "0", "29")
        for user, items in without_items(dataset, ["29"]).sequences.items()
    }
    data = write_dataset(replace(dataset, sequences=sequences), tmp_path / "data")
    (tmp_path / "r.toml").write_text(RECIPE)
    (tmp_path / "s.toml").write_text(
        'data = "data"\nrounds = 0\nbaselines = []\nalso_on_llama = []\n'
        "[[variant]]\n[protocol]\nusers = 2\n"
        '[model]\nrecipe = "r.toml"\nall_data = true\n[prompt]\nitem_format = "atomic"'
    )
    [refitted] = cli("run", tmp_path / "s.toml", "--out", tmp_path, "--json").json["verdict"][
        "all_data_files"
    ]
    for path, learned in ((tmp_path / "gguf/dense-f16.gguf", False), (refitted, True)):
        asked = (*sequences["u1"][:-1], "-k", 1, "--exclude-seen", "--json")
        [best] = cli("recommend", path, *asked).json["items"]
        assert (best["id"] == "29") == learned
    limit = (tmp_path / "gguf/dense-f16.gguf").stat().st_size
    too_large = cli("run", tmp_path / "s.toml", "--out", tmp_path, "--max-size", limit)
    assert too_large.status == 3 and not (tmp_path / "ship.gguf").exists()
    chosen, again = (
        open_checkpoint(str(tmp_path / name / "checkpoints/dense")).provenance["training"]
        for name in ("", "all-data")
    )
    assert again["chosen_epoch"] == again["epochs"] == chosen["chosen_epoch"]

    def evaluated(name, changed):
        folder = write_dataset(replace(dataset, sequences=changed), tmp_path / name)
        return cli(
            "eval", refitted, "--data", folder, "--users", 1, "--out", tmp_path / f"{name}-run"
        )

    assert cli(
        "eval", refitted, "--data", data, "--split", "valid", "--out", tmp_path / "v"
    ).refused("--all-data")
    later = {user: (*items, "3") for user, items in sequences.items()}
    assert evaluated("some", later | {"u7": sequences["u7"]}).refused("--all-data", "'u7'")
    assert evaluated("all", later).status == 0

    flags = ("--data", data, "--quant", "q8_0", "--rounding", "learned", "--minutes", 0.01)
    flags += (
        "--teacher",
        tmp_path / "all-data/checkpoints/dense",
        "--out",
        tmp_path / "taught.gguf",
    )
    assert cli("convert", tmp_path / "checkpoints/dense", *flags).status == 0
    assert cli("eval", tmp_path / "taught.gguf", "--data", data, "--out", tmp_path / "t").refused(
        "--all-data"
    )


@pytest.mark.parametrize("item_format", ["atomic", "semantic"])
def test_last_weeks_model_catches_up_and_old_items_keep_their_codes(
    cli, dataset, small_recipe, tmp_path, item_format
):
    plain, recipe = (
        replace(dataset, titles={}, codes={}),
        small_recipe.model_copy(update={"epochs": 1}),
    )
    train_model(
        without_items(plain, ["5", "28"]),
        tmp_path / "old",
        prompt=PromptOptions(item_format=item_format),
        recipe=recipe,
    )
    flags = ("--data", write_dataset(without_items(plain, ["9"]), tmp_path / "data"), "--json")
    assert cli(
        "train", "--base", tmp_path / "old", "--all-data", "--out", tmp_path / "new", *flags
    ).json["all_data"]
    assert cli("convert", tmp_path / "new", "--out", tmp_path / "m.gguf", *flags).status == 0
    listed = cli("recommend", tmp_path / "m.gguf", "5", "-k", 30, "--json").json
    assert not listed["unknown"] and len(listed["items"]) == 29
    old, new = (open_checkpoint(str(tmp_path / name)).metadata.codes for name in ("old", "new"))
    assert all(new[item] == code for item, code in old.items() if item != "9")
    assert len(set(new.values())) == (29 if item_format == "semantic" else 0)


def test_listed_items_can_stay_in_the_catalogue(cli, tmp_path):
    rows = [f"{user},{item},{item}" for user in range(5) for item in range(5)]
    (tmp_path / "log.csv").write_text("\n".join(["user,item,time", *rows, "0,7,9"]))
    (tmp_path / "items.csv").write_text("item,title\n" + "".join(f"{n},T{n}\n" for n in range(9)))
    for flags, count in (((), 5), (("--keep-listed",), 9)):
        cli(
            "prepare",
            tmp_path / "log.csv",
            "--items",
            tmp_path / "items.csv",
            *flags,
            "--out",
            tmp_path / "d",
        )
        assert len(load_dataset(str(tmp_path / "d")).items) == count


def test_an_index_that_was_made_again_does_not_move_old_items(trained_on_codes, dataset):
    remade = replace(
        dataset, codes=dataset.codes | {"0": dataset.codes["1"], "1": dataset.codes["0"]}
    )
    plans = [
        plan_training(d, PromptOptions(), TrainOptions(base=str(trained_on_codes)))
        for d in (dataset, remade)
    ]
    assert [(plan.dataset.codes, plan.spec.own_codes) for plan in plans] == [
        (dataset.codes, False),
        (dataset.codes, True),
    ]


def test_catching_up_aims_at_the_base_models_probabilities_and_at_new_tokens():
    model, old, new = random_model(12).eval(), 4, 11
    objective = SoftTargets(model, BaseModelTeacher(model, 0.8, [new], bfloat16=False))
    with torch.no_grad():
        before = model(torch.tensor([[1]])).logits[0, 0, :new].softmax(0)
        model.lm_head.weight.mul_(3)
        now = model(torch.tensor([[1]])).logits[0, 0].log_softmax(0)
        found = [objective.loss([Example([1, t], [IGNORED, t])], None, 0) for t in (old, new)]
    wanted = [-0.2 * now[old] - 0.8 * before @ now[:new], -now[new]]
    torch.testing.assert_close(found, wanted)


def test_a_compressed_model_remembers_its_codes(cli, trained_on_codes, dataset, data, tmp_path):
    flags = ("--data", data, "--method", "svd", "--keep", 0.9, "--out", tmp_path / "half")
    assert cli("compress", trained_on_codes, *flags).status == 0
    assert trained_codes(tmp_path / "half") == dataset.codes
