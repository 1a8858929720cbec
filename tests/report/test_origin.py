"""Every variant of one model has its origin, and no other model has."""

import shutil

from safetensors.torch import load_file, save_file

from edge_rec.conversion.options import ConvertOptions
from edge_rec.conversion.read_back.checkpoint import read_back
from edge_rec.conversion.requantize import requantize
from edge_rec.evaluation.runs.folder import origin_of_run, read_summary
from edge_rec.prompts.options import PromptOptions
from edge_rec.runtime.files.bundle import read_bundle
from edge_rec.runtime.files.gguf_file import read_gguf
from edge_rec.training.recipe import FineTuneRecipe
from tests.support.models import CODES, factor, to_gguf, train_model
from tests.support.runs import RUNS

OWN = PromptOptions()


def origin(path):
    return read_bundle(read_gguf(path)).provenance["origin"]


def test_quantizing_compressing_and_reading_back_keep_it(
    cli, titles_gguf, factored_gguf, dataset, data, tmp_path
):
    q8, back = tmp_path / "q8.gguf", tmp_path / "back"
    requantize(titles_gguf, dataset, q8, prompt=OWN, options=ConvertOptions(quant="q8_0"))
    read_back(q8, dataset, OWN, back)
    again = to_gguf(factor(back, dataset, tmp_path / "f", OWN), dataset, tmp_path / "f.gguf")
    summary = cli(
        "eval", again, "--data", data, "--users", 1, "--out", tmp_path / "r", "--json"
    ).json
    assert {*map(origin, (titles_gguf, factored_gguf, q8))} == {summary["origin"]}


def test_any_other_weights_have_another(dense, codes_gguf, dataset, tmp_path):
    for seed in (0, 1):
        recipe = FineTuneRecipe(epochs=1)
        train_model(
            dataset, tmp_path / str(seed), prompt=CODES, recipe=recipe, base=str(dense), seed=seed
        )
    weights = shutil.copytree(tmp_path / "0", tmp_path / "edited") / "model.safetensors"
    save_file({name: 2 * tensor for name, tensor in load_file(weights).items()}, weights)
    files = [
        to_gguf(tmp_path / n, dataset, tmp_path / f"{n}.gguf", prompt=CODES)
        for n in ("0", "1", "edited")
    ]
    assert len({*map(origin, [codes_gguf, *files])}) == 4


def test_the_runs_of_a_release_are_grouped_by_their_training():
    atomic, factored, title, markov = (
        origin_of_run(read_summary(RUNS / name))
        for name in ("atomic", "factored", "title", "markov")
    )
    assert atomic == factored != title and title and markov is None
