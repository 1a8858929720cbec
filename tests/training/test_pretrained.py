"""A pretrained model that learns from the small one."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from edge_rec import Recommender
from edge_rec.checkpoint.checkpoint import prompter_for
from edge_rec.checkpoint.opening import open_checkpoint
from edge_rec.core.errors import UserError
from edge_rec.data.split import held_out
from edge_rec.distill.examples import IGNORED, answer_example
from edge_rec.distill.objectives import answer_tokens
from edge_rec.distill.objectives.answer_tokens import AnswerTokens
from edge_rec.distill.teachers.small_model import SmallModelTeacher
from edge_rec.prompts.encoding import build_prompter
from edge_rec.prompts.items import code_tokens
from edge_rec.prompts.options import PromptOptions
from edge_rec.runtime.search.paths import item_scores
from edge_rec.scoring.fit import ScoringFit
from edge_rec.scoring.scorer import CatalogueScorer
from edge_rec.study.choose.layouts import Layouts
from edge_rec.study.study_file import StudyFile, checked_study
from edge_rec.training.codes import codes_of
from edge_rec.training.list_tuning import TeacherLists
from edge_rec.training.options import TrainOptions
from edge_rec.training.plan import plan_training
from edge_rec.training.pretrained import load_for_tuning
from edge_rec.training.recipe import FineTuneRecipe, Recipe, built_in_fine_tuning
from edge_rec.training.small_model.scratch import new_tokenizer
from edge_rec.training.train import train
from tests.support.datasets import tiny_dataset, write_dataset
from tests.support.models import (
    hit_rate_at_three,
    random_checkpoint,
    to_gguf,
    train_model,
)
from tests.support.oracles import load_with_transformers, log_share, serve

ATOMIC = PromptOptions(item_format="atomic")


@pytest.fixture(scope="module")
def teacher(dataset, small_recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher") / "small"
    train_model(dataset, folder, prompt=ATOMIC, recipe=small_recipe)
    return folder


@pytest.mark.parametrize(
    ("item_format", "gemma"),
    [("atomic", False), ("semantic", False), ("title", False), ("atomic", True)],
)
@torch.no_grad()
def test_the_saved_model_is_the_one_that_was_trained(
    dense, teacher, dataset, item_format, gemma, tmp_path, monkeypatch
):
    if gemma:  # It scales its embedding rows as it reads them.
        shape = {"head_dim": 32, "query_pre_attn_scalar": 32, "pad_token_id": None}
        dense = random_checkpoint(tmp_path / "gemma", dataset, "gemma3_text", **shape)
    monkeypatch.setattr(answer_tokens, "_FULL_SOFTMAX_POSITIONS", 999)
    dataset = replace(
        dataset,
        codes={
            item: tuple(t.replace("<", "<x") for t in code) for item, code in dataset.codes.items()
        },
    )
    base, spec = open_checkpoint(str(dense)), PromptOptions().completed(item_format)
    recipe = built_in_fine_tuning("fine-tune").model_copy(update={"precision": "float32"})
    model, new = load_for_tuning(base, recipe, code_tokens(dataset, item_format))
    prompter = build_prompter(spec, dataset, base.tokenizer, 2048)
    small = SmallModelTeacher(
        prompter, ScoringFit(), open_checkpoint(str(teacher)), dataset, model.device
    )
    student = AnswerTokens(model, small, new, bfloat16=False)
    assert bool(student.new) == (item_format != "title")
    for parameter in student.new.parameters() if student.new else ():
        parameter.add_(0.01 * torch.randn_like(parameter))
    example = answer_example(prompter, [3, 1, 4], 5)
    trained, targets = (
        student.loss([example], np.random.default_rng(0), 0),
        small.targets([example]),
    )

    student.fold()
    saved = model(torch.tensor([example.tokens[:-1]])).logits[targets.counted].log_softmax(1)
    of_answers = saved[:, targets.tokens]
    wanted = torch.nn.functional.cross_entropy(of_answers, targets.probabilities)
    assert torch.allclose(trained, wanted - of_answers.logsumexp(1).mean(), atol=1e-4)


@pytest.mark.parametrize(
    ("flags", "how"),
    [
        (("atomic",), 'lora_rank = 16\nprecision = "bfloat16"'),
        (("atomic", "--titles"), ""),
        (("semantic",), "lora_rank = 16"),
    ],
)
def test_it_learns_in_each_format(cli, dense, teacher, dataset, data, tmp_path, flags, how):
    (tmp_path / "r.toml").write_text(f"teacher = true\nepochs = 3\nlearning_rate = 3e-3\n{how}")
    given = ("--base", dense, "--teacher", teacher, "--recipe", tmp_path / "r.toml")
    assert (
        cli(
            "train", "--data", data, *given, "--item-format", *flags, "--out", tmp_path / "c"
        ).status
        == 0
    )
    assert hit_rate_at_three(tmp_path / "c", dataset, tmp_path / "m.gguf") > 0.5


def test_new_codes_are_learned_at_the_forks_and_served_so(cli, dataset, teacher, data, tmp_path):
    tokenizer = new_tokenizer(PromptOptions().completed("title"), dataset, 350)
    base = random_checkpoint(tmp_path / "base", dataset, tokenizer=tokenizer)
    quick = {"epochs": 3, "learning_rate": 5e-3, "precision": "float32"}
    recipe = built_in_fine_tuning("fine-tune").model_copy(update=quick)
    given = {"base": str(base), "teacher": str(teacher), "recipe": recipe}
    prompt = PromptOptions(item_format="semantic")
    assert train_model(dataset, tmp_path / "c", prompt=prompt, **given)["at_forks"]
    path = to_gguf(tmp_path / "c", dataset, tmp_path / "m.gguf", prompt=PromptOptions())
    flags = ("--data", data, "--cutoffs", 3, "--metric", "HR@3", "--out", tmp_path / "run")
    run = cli("eval", path, *flags, "--json").json
    assert run["protocol"]["scoring"] == "catalogue" and run["metrics"]["HR@3"] > 0.5
    assert cli("eval", path, *flags, "--protocol", "lc-rec").refused("codes_at_forks")
    tuned = open_checkpoint(str(tmp_path / "c"))
    layouts = Layouts.of(tuned, prompter_for(tuned, dataset, prompt), dataset, 0, trim_vocab=True)
    assert layouts.quantized("q8_0").file_bytes < path.stat().st_size  # A search can size it.

    (items := tmp_path / "items.csv").write_text("item_id,title\nnew,Halo 3\n")
    scores = []
    for exposure in (0, 1):
        new = tmp_path / f"{exposure}.gguf"
        assert (
            cli("update", path, "--items", items, "--exposure", exposure, "--out", new).status == 0
        )
        with Recommender(new) as recommender:
            scores.append({item.id: item.score for item in recommender.recommend(["3"], 31)})
        assert np.logaddexp.reduce([*scores[-1].values()]) == pytest.approx(0, abs=1e-4)
    assert scores[1]["new"] > scores[0]["new"]


def test_own_codes_cluster_the_teachers_item_vectors(dataset, teacher, tmp_path):
    bare = replace(dataset, codes={})
    tokenizer = new_tokenizer(PromptOptions().completed("title"), dataset, 350)
    base = random_checkpoint(tmp_path / "base", dataset, tokenizer=tokenizer)
    recipe = built_in_fine_tuning("fine-tune").model_copy(update={"epochs": 1})
    given = {"base": str(base), "teacher": str(teacher), "recipe": recipe}
    train_model(bare, tmp_path / "c", prompt=PromptOptions(item_format="semantic"), **given)
    vocabulary = open_checkpoint(str(teacher)).tokenizer.vocabulary
    rows = [vocabulary[f"<item_{item}>"] for item in dataset.items]
    vectors = load_with_transformers(teacher).lm_head.weight.detach()[rows].numpy()
    assert open_checkpoint(str(tmp_path / "c")).metadata.codes == codes_of(dataset, vectors, 0)


def test_tuning_at_the_forks_learns_titles_and_reports_the_loss_that_is_served(
    cli, trained_on_titles, dataset, tmp_path, few_steps
):
    """The base model has learned that the next item is one up, and now it is one down."""
    turned = replace(dataset, sequences={user: s[::-1] for user, s in dataset.sequences.items()})
    recipe = built_in_fine_tuning("fine-tune-titles").model_copy(
        update={"epochs": 3, "batch_tokens": 128, "learning_rate": 5e-3, "precision": "float32"}
    )
    small = Recipe(width=64, feed_forward=64, epochs=20, batch_tokens=256, dropout=0)
    train_model(turned, tmp_path / "small", prompt=ATOMIC, recipe=small)
    given = {"base": str(trained_on_titles), "teacher": str(tmp_path / "small")}
    result = train_model(turned, tmp_path / "c", prompt=PromptOptions(), recipe=recipe, **given)
    path = to_gguf(tmp_path / "c", turned, tmp_path / "m.gguf")
    with serve(path, scoring="catalogue", k=3) as searcher:
        prompter, served = searcher.prompter, []
        catalog, cases = prompter.catalog, held_out(turned, "valid")
        small = SmallModelTeacher(
            prompter, prompter.fit, open_checkpoint(given["teacher"]), turned, "cpu"
        )
        scoring, every = CatalogueScorer(catalog, prompter.fit), range(len(catalog.ids))
        firsts = np.array([scoring.forks.choices[item][0] for item in every])
        for case in cases:
            [(rank, score)] = searcher.places_of([case.target], [searcher.rank(case.history)])
            score -= log_share(catalog, int(case.target))
            prompt = prompter.prompt(history := catalog.numbers(case.history))
            likeliest = np.bincount(firsts, small.item_probabilities([prompt.items])[-1]).argsort()
            if firsts[int(case.target)] not in likeliest[-3:]:
                others = [item for item in every if firsts[item] not in likeliest[-3:]]
                scores = item_scores(searcher.engine, scoring.after(history), prompt.tokens, others)
                score = np.logaddexp.reduce(scores)
            served.append((bool(rank), score))
    hit_rate, log_p = np.mean(served, axis=0)
    assert hit_rate > 0.5 and not result["kept_base"]
    # The repeat term is fitted once more afterwards.
    assert log_p == pytest.approx(-result["validation_loss"], abs=0.05)
    flags = ("--data", write_dataset(turned, tmp_path / "data"), "--out", tmp_path / "run")
    assert cli("eval", path, *flags, "--search", "list").refused("held-list", "--for-lists")
    assert cli("eval", path, *flags, "--protocol", "llmrank").refused("--for-lists")


def test_a_study_of_written_lists_tunes_for_them_on_a_short_prompt(dense, teacher, dataset):
    model = {"base": str(dense), "teacher": str(teacher)}
    table = {"data": "any", "model": model, "protocol": {"search": "list"}}
    training = checked_study(StudyFile.from_table(table, "study")).training
    plan = plan_training(dataset, PromptOptions(descriptions=True, history=2), training)
    assert plan.answering == {"search": "list"} and plan.teacher
    assert (plan.spec.history, plan.spec.item_tokens, plan.spec.title_tokens) == (2, 20, 9)
    with pytest.raises(UserError, match="--for-lists needs titles"):
        plan_training(dataset, ATOMIC, training)


def test_the_answer_of_a_list_example_is_the_teachers_top_of_the_listed_items(
    dense, teacher, dataset
):
    spec, tokenizer = PromptOptions().completed("title"), open_checkpoint(str(dense)).tokenizer
    prompter, cpu = build_prompter(spec, dataset, tokenizer, 1024), torch.device("cpu")
    small = SmallModelTeacher(prompter, ScoringFit(), open_checkpoint(str(teacher)), dataset, cpu)
    prompts = [prompter.prompt(history) for history in ([4], [20, 7, 9], [1, 2])]
    chances = [small.item_probabilities([prompt.items])[-1].numpy() for prompt in prompts]
    useful = np.square(chances).sum(0).argsort()[-12:].tolist()
    lists = TeacherLists(small, prompter)
    lists.limit_to(12, prompts)
    for prompt, chance, example in zip(prompts, chances, lists.examples(prompts), strict=True):
        best = sorted({*useful, *prompt.items}, key=lambda item: -chance[item])
        titles = [*dict.fromkeys(prompter.catalog.titles[item] for item in best)]
        answer = [token for token in example.labels if token != IGNORED]
        assert tokenizer.inner.decode(answer).splitlines() == titles[:10]
        assert example.tokens == prompt.tokens + answer


def test_a_model_that_is_tuned_for_lists_writes_them_unasked(
    cli, trained_on_titles, teacher, dataset, data, tmp_path
):
    options = TrainOptions(base=str(trained_on_titles), teacher=str(teacher), for_lists=True)
    recipe = FineTuneRecipe(teacher=True, epochs=3, learning_rate=2e-3)
    result = train(plan_training(dataset, PromptOptions(), options, recipe), tmp_path / "tuned")
    path = to_gguf(tmp_path / "tuned", dataset, tmp_path / "m.gguf")
    flags = ("--users", 16, "--batch", 8, "--list-tokens", 120, "--out", tmp_path / "run", "--json")
    summary = cli("eval", path, "--data", data, *flags).json
    assert not result["kept_base"] and summary["protocol"]["search"] == "list"
    assert summary["parse"]["unknown"] < 0.3 and summary["metrics"]["HR@5"] > 0.5


@pytest.mark.parametrize(
    ("base", "taught"),
    [("trained_on_titles", True), ("trained_on_codes", True), ("trained_on_codes", False)],
)
def test_a_model_that_tuning_makes_worse_is_kept(
    cli, teacher, data, tmp_path, request, few_steps, base, taught
):
    base = request.getfixturevalue(base)
    (tmp_path / "r.toml").write_text(
        f"teacher = {str(taught).lower()}\nepochs = 1\nlearning_rate = 0.5"
    )
    flags = ("--base", base, *("--teacher", teacher) * taught, "--recipe", tmp_path / "r.toml")
    outcome = cli("train", "--data", data, *flags, "--out", tmp_path / "c", "--json")
    assert outcome.json["kept_base"] and "weights unchanged" in " ".join(outcome.err.split())
    before, after = (load_with_transformers(f).state_dict() for f in (base, tmp_path / "c"))
    torch.testing.assert_close(after, before, atol=0, rtol=0)


def test_a_base_without_a_prompt_gets_short_titles_or_else_item_tokens(dense, dataset):
    def spec_for(**changes):
        given = (
            replace(dataset, codes={}, **changes),
            PromptOptions(),
            TrainOptions(base=str(dense)),
        )
        return plan_training(*given).spec

    assert (spec_for().item_format, spec_for().title_tokens) == ("title", 9)
    assert spec_for(titles={}).item_format == "atomic"
    assert plan_training(dataset, PromptOptions(), TrainOptions()).spec.item_format == "atomic"


def test_by_default_a_teacher_is_trained_and_the_text_is_kept(
    cli, dataset, data, tmp_path, few_steps
):
    base = random_checkpoint(
        tmp_path / "base", dataset, "qwen3", tie_word_embeddings=True, head_dim=16
    )
    flags = ("--base", base, "--item-format", "atomic", "--out", tmp_path / "c", "--json")
    assert cli("train", "--data", data, *flags).json["recipe"]["teacher"]
    before, after = (
        load_with_transformers(f).get_input_embeddings().weight for f in (base, tmp_path / "c")
    )
    assert len(after) == len(before) + 30 and torch.equal(after[: len(before)], before)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["base", "c"]


def test_no_test_target_is_seen(dense, small_recipe, tmp_path, few_steps):
    original, rng = tiny_dataset(users=24), random.Random(0)
    changed = {
        user: (*items[:-1], rng.choice(original.items))
        for user, items in original.sequences.items()
    }
    for name, dataset in {"a": original, "b": replace(original, sequences=changed)}.items():
        train_model(dataset, tmp_path / name, prompt=ATOMIC, recipe=None, base=str(dense))
    first, second = ((tmp_path / name / "model.safetensors").read_bytes() for name in "ab")
    assert first == second


def test_a_teacher_of_another_format_is_refused(cli, dense, trained_on_codes, data, tmp_path):
    flags = ("--base", dense, "--teacher", trained_on_codes, "--out", tmp_path / "c")
    assert cli("train", "--data", data, *flags).refused(
        "cannot be a teacher", "--item-format atomic"
    )
