"""Training scores logits as serving does."""

import json
import random
from dataclasses import asdict

import numpy as np
import pytest
import torch

from edge_rec import Recommender
from edge_rec.checkpoint.checkpoint import prompter_for
from edge_rec.checkpoint.opening import open_checkpoint
from edge_rec.distill.teachers.small_model import SmallModelTeacher
from edge_rec.prompts.catalog import Catalog, TokenLists
from edge_rec.prompts.options import PromptOptions
from edge_rec.prompts.prompter import Pieces, Prompter
from edge_rec.prompts.spec import SLOT, PromptSpec
from edge_rec.scoring.fit import REPEAT_FEATURES, RepeatFit, ScoringFit
from edge_rec.scoring.forks import log_softmax_by_group
from edge_rec.scoring.scorer import scorer_for
from edge_rec.scoring.torch_twin import Choices, TorchScorer
from tests.support.models import to_gguf, train_model

TOKENS = 6


@pytest.mark.parametrize("seed", range(24))
def test_the_twin_gives_siblings_the_probabilities_that_the_scorer_does(seed):
    """The catalogue's paths may be equal, and one may begin another."""
    rng, draws = random.Random(seed), np.random.default_rng(seed)
    paths = TokenLists.of([rng.choices(range(4), k=rng.randint(1, 4)) for _ in range(14)])
    names = [*map(str, range(len(paths)))]
    catalog = Catalog(names, names, paths, draws.integers(0, 9, len(paths)))
    prompter = Prompter(PromptSpec("semantic", SLOT, "", ""), Pieces([], [], [], []), catalog, 99)
    repeats = RepeatFit(draws.normal(0, 0.5, REPEAT_FEATURES).tolist(), [1, 0.35][seed % 2])
    priors = draws.integers(1, 5000, len(paths.tokens)) if seed // 2 % 2 else None
    scorer = scorer_for(prompter, ScoringFit(0.7, priors, repeats if seed % 3 else None))
    trie, histories = scorer.trie, [rng.choices(range(14), k=n) for n in (1, 9)]
    inner = np.unique(trie.parent[1:])
    nodes, history_of = np.tile(inner, 2), np.arange(2).repeat(len(inner))
    logits = torch.from_numpy(draws.normal(0, 2, (len(nodes), TOKENS))).float()

    choices = Choices(np.arange(len(nodes)), nodes, histories, history_of)
    trained = TorchScorer(scorer).for_choices(choices, None)(logits).double().numpy()
    for row, (node, history) in enumerate(zip(nodes, history_of, strict=True)):
        children, count = trie.children(np.array([node]))
        outputs = logits[row].double().log_softmax(0).numpy()[trie.token[children]]
        served = scorer.after(histories[history]).of_children(children, count, outputs)
        found = log_softmax_by_group(trained[row, trie.token[children]], count)
        np.testing.assert_allclose(found, log_softmax_by_group(served, count), atol=1e-4)


def test_the_small_model_teaches_the_probabilities_that_it_serves(dataset, small_recipe, tmp_path):
    recipe = small_recipe.model_copy(update={"epochs": 1})
    train_model(dataset, folder := tmp_path / "c", prompt=PromptOptions(), recipe=recipe)
    stored = json.loads((file := folder / "edge_rec.json").read_text())
    stored["scoring"]["repeats"] = asdict(RepeatFit([1.0, -0.5] + [0.1] * 13, 0.35))
    file.write_text(json.dumps(stored))
    checkpoint, history = open_checkpoint(str(folder)), [4, 9, 4, 12]
    prompter = prompter_for(checkpoint, dataset, PromptOptions())
    teacher = SmallModelTeacher(prompter, ScoringFit(), checkpoint, dataset, torch.device("cpu"))
    with Recommender(to_gguf(folder, dataset, tmp_path / "m.gguf", prompt=PromptOptions())) as file:
        served = {int(item.id): np.exp(item.score) for item in file.recommend(history, 30)}
    wanted = np.array([served[item] for item in range(30)])
    taught = teacher.item_probabilities([history])[-1].numpy()
    np.testing.assert_allclose(taught, wanted / wanted.sum(), rtol=1e-3)
