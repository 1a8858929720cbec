"""A study makes again what has changed, and nothing else."""

import json
from dataclasses import replace

import pytest

from edge_rec.core.cache_key import REVISIONS
from edge_rec.prompts.options import PromptOptions
from edge_rec.training.options import TrainOptions
from edge_rec.training.plan import plan_training
from edge_rec.training.train import train_key
from tests.support.datasets import tiny_dataset, write_dataset
from tests.support.processes import lists_of

pytestmark = pytest.mark.usefixtures("quick")

DATASET = replace(tiny_dataset(users=12), codes={})


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture
def remade(few_steps, cli, recipes, tmp_path):
    """Builds a study that has no recipe file, and gives the outputs that were not up to date."""
    write_dataset(DATASET, tmp_path / "data")
    (tmp_path / "v.toml").write_text('[[variant]]\nmethod = "whiten"')
    (tmp_path / "s.toml").write_text('data = "data"\nvariants = "v.toml"\nbaselines = ["sasrec"]')
    outputs = {
        "train": "checkpoints/dense",
        "compress": "checkpoints/whiten-0.5",
        "convert": "gguf/whiten-0.5-f16.gguf",
        "sasrec": "lists",
    }

    def run(*flags):
        folders = "--out", tmp_path / "o", "--pack", tmp_path / "p"
        outcome = cli("run", tmp_path / "s.toml", *folders, *flags)
        assert outcome.status == 0, outcome.err
        kept = outcome.err.splitlines()
        return [s for s, name in outputs.items() if f"Up to date: {tmp_path}/o/{name}" not in kept]

    assert run() == list(outputs)
    return run


def test_only_the_steps_that_a_change_affects_run_again(remade, recipes, tmp_path, monkeypatch):
    monkeypatch.setattr("edge_rec.__version__", "9.9.9")
    assert remade() == []
    edit(recipes / "atomic.toml", "learning_rate = 4e-3", "learning_rate = 3e-3")
    assert remade() == ["train", "compress", "convert"]
    edit(recipes / "sasrec.toml", "dropout = 0.05", "dropout = 0.2")
    assert remade() == ["sasrec"]
    write_dataset(replace(DATASET, titles=DATASET.titles | {"9": "Corrected"}), tmp_path / "data")
    assert remade() == ["train", "compress", "convert"]  # The teacher reads titles.
    monkeypatch.setitem(REVISIONS, "compress", REVISIONS["compress"] + 1)
    assert remade() in (["compress"], ["compress", "convert"])  # The output may be the same.
    assert remade("--rebuild") == ["train", "compress", "convert", "sasrec"]


@pytest.mark.parametrize("item_format", ["title", "semantic"])
def test_a_model_that_reads_titles_or_makes_codes_from_them_depends_on_them(item_format):
    prompt, changed = PromptOptions(item_format=item_format), DATASET.titles | {"9": "Corrected"}
    datasets = DATASET, replace(DATASET, titles=changed)
    assert len({train_key(plan_training(each, prompt, TrainOptions())) for each in datasets}) == 2


def test_more_rounds_time_again_and_more_workers_evaluate_nothing(cli, dense, data, tmp_path):
    def run(rounds, *flags):
        top = f'data = "{data}"\nvariants = "v.toml"\nbaselines = []\nalso_on_llama = []'
        tables = f'[model]\ncheckpoint = "{dense}"\n[protocol]\nusers = 4'
        (tmp_path / "s.toml").write_text(f"{top}\nrounds = {rounds}\n{tables}")
        said = cli("run", tmp_path / "s.toml", "--out", tmp_path, *flags).err
        timing = json.loads((tmp_path / "runs/dense-f16/timing.json").read_text())
        return "Evaluating" in said, "Timing" in said, len(timing["round_ms"])

    (tmp_path / "v.toml").write_text("[[variant]]")
    assert run(6) == (True, True, 6)
    assert run(6, "--workers", 2) == (False, False, 6)
    assert run(8) == (False, True, 8)
    assert run(8, "--rebuild") == (True, True, 8)


def test_a_run_carried_on_by_other_workers_has_no_single_request_latency(
    cli, codes_gguf, data, tmp_path
):
    def run(name, *flags):
        return cli("eval", codes_gguf, "--data", data, "--out", tmp_path / name, "--json", *flags)

    run("mixed", "--users", 4, "--workers", 2)
    assert "edge-rec time" in run("mixed", "--users", 4).err
    assert not run("mixed", "--users", 8).json["single_request"]
    assert run("alone", "--users", 8).json["single_request"]
    assert lists_of(tmp_path / "mixed") == lists_of(tmp_path / "alone")
