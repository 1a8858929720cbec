"""Fitting catalogue scoring to a model: its priors at every fork, and the rest on validation.

An LLM takes minutes, so both are kept in the user's cache folder. The priors take most of that
time, and are the same for any length of history.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edge_rec.core import progress
from edge_rec.core.errors import UserError
from edge_rec.core.reading import digest, file_digest
from edge_rec.core.writing import new_file
from edge_rec.data.dataset import Dataset
from edge_rec.data.downloads import cache_folder
from edge_rec.data.split import held_out
from edge_rec.prompts.catalog import Ints
from edge_rec.prompts.prompter import Prompter
from edge_rec.prompts.trie import ROOT
from edge_rec.runtime.engines import open_engine
from edge_rec.runtime.engines.base import START, Capacity, Scores
from edge_rec.runtime.files.gguf_file import GgufFile
from edge_rec.runtime.options import ServingOptions
from edge_rec.scoring.fit import ScoringFit
from edge_rec.scoring.forks import Forks, log_softmax_by_group
from edge_rec.scoring.scale_fit import (
    UNFITTED_SCALE,
    Case,
    constant_repeats,
    fit_scale,
    forks_on_way,
)

TITLE = "Fitting catalogue scoring"
_REVISION = 2
_TREE_TOKENS = 192
_VALIDATION_USERS, _FEWEST_USERS = 96, 16


class _Question(NamedTuple):
    prompt: list[int]
    history: list[int]
    target: int


class TokenTree(NamedTuple):
    """This is a prompt with some forks after it, as the arguments of `Engine.extend`."""

    tokens: list[int]
    parents: list[int]
    counts: Ints
    wanted: Ints


ReadTrees = Callable[[list[TokenTree]], Iterable[Scores]]
"""It returns each tree's wanted logits, up to a constant for each token."""


def completed_fit(
    prompter: Prompter, known: ScoringFit, dataset: Dataset | None, model: str, read: ReadTrees
) -> ScoringFit:
    """Return `known` with its missing priors and scale. Without a `dataset`, a new scale is 0.5.

    `model` is a digest of the weights that `read` runs.
    """
    catalog, forks = prompter.catalog, Forks(prompter.catalog)
    if not (blank := prompter.blank or prompter.pieces.terminator):
        raise UserError("Catalogue scoring needs a prompt that has tokens without a history.")
    stored = np.zeros_like(catalog.paths.tokens)
    if known.priors is not None:  # It lacks the paths that `update` has just added.
        stored[: len(known.priors)] = known.priors
    inputs = [catalog.paths.tokens, catalog.paths.starts, catalog.popularity, stored]
    key = [_REVISION, model, blank, [x.tolist() for x in inputs]]
    priors = _cached(key, stored.shape, lambda: _priors(forks, blank, stored, read))
    if known.scale or not (dataset and (questions := _validation(prompter, dataset))):
        return ScoringFit(known.scale or UNFITTED_SCALE, priors, known.repeats)
    cases = held_out(dataset, "valid")
    repeats = constant_repeats([target in c.history for c in cases for target in c.targets])
    unscaled, key = ScoringFit(0, priors, repeats), [*key, repeats.weights[0], questions]
    scale = _cached(key, (), lambda: _scale(forks, unscaled, questions, read))
    return ScoringFit(float(scale), priors, known.repeats or repeats)


def tokens_to_fit(prompter: Prompter, dataset: Dataset) -> int:
    """Return about how many tokens the model reads for a fit that is not in the cache."""
    prompts = sum(len(question.prompt) for question in _validation(prompter, dataset))
    return int(Forks(prompter.catalog).run_lengths.sum()) + prompts


def _cached(key: object, shape: tuple[int, ...], make: Callable[[], ArrayLike]) -> NDArray[Any]:
    """Return the array that the cache has under `key`. A missing or damaged one is made again."""
    path = cache_folder("scoring") / f"{digest(key)}.npz"
    # Damage raises any of a dozen errors in zipfile, zlib and numpy's header parser.
    with suppress(Exception), np.load(path) as stored:
        if (value := np.asarray(stored["value"])).shape == shape:
            return value
    value = np.asarray(make())
    with suppress(OSError, UserError), new_file(path) as draft, draft.open("wb") as file:
        np.savez_compressed(file, value=value)
    return value


def fit_of_file(
    file: GgufFile,
    prompter: Prompter,
    known: ScoringFit,
    dataset: Dataset | None = None,
    serving: ServingOptions = ServingOptions(),
) -> ScoringFit:
    """Return `known` if it has priors, and otherwise complete it with the file's model."""
    if known.has_priors:
        return known
    read = engine_reader(file, serving)
    return completed_fit(prompter, known, dataset, file_digest(file.source), read)


def engine_reader(file: GgufFile, serving: ServingOptions = ServingOptions()) -> ReadTrees:
    def read(trees: list[TokenTree]) -> Iterator[Scores]:
        ends = max(len(tree.tokens) - len(set(tree.parents)) + 1 for tree in trees)
        capacity = Capacity(max(len(tree.tokens) for tree in trees), ends)
        plain = ServingOptions(
            engine=serving.engine, threads=serving.threads, gpu_layers=serving.gpu_layers
        )
        among = np.unique(np.concatenate([tree.wanted for tree in trees]))
        with (
            closing(open_engine(file, capacity, plain, among)) as engine,
            progress.task(TITLE, len(trees), "passes") as update,
        ):
            for done, tree in enumerate(trees, 1):
                engine.rewind(0)
                yield engine.extend(*tree)
                update(done, "")

    return read


def _validation(prompter: Prompter, dataset: Dataset) -> list[_Question]:
    """Return validation cases, or none if there are too few to fit a scale on."""
    catalog, questions = prompter.catalog, []
    with suppress(UserError):  # No user may have a validation target.
        for case in held_out(dataset, "valid", _VALIDATION_USERS):
            if case.target in catalog and (history := catalog.known_numbers(case.history)):
                prompt, target = prompter.prompt(history).tokens, catalog.number_of[case.target]
                questions.append(_Question(prompt, history, target))
    return questions if len(questions) >= _FEWEST_USERS else []


def _priors(forks: Forks, blank: list[int], known: Ints, read: ReadTrees) -> Ints:
    """Return the priors as a fit stores them. Only the forks that `known` lacks are read."""
    priors, trie = forks.priors(known), forks.trie
    is_known = priors != 0
    groups = [*_groups(forks, set(trie.parent[1:][~is_known[1:]].tolist()))]
    logits = [*read([_tree(forks, blank, group) for group in groups])] if groups else []
    for group, found in zip(groups, logits, strict=True):
        children, counts = trie.children(np.array(group))
        own, had, starts = (
            log_softmax_by_group(found, counts),
            is_known[children],
            counts.cumsum() - counts,
        )
        # Known priors may be the model's before its tuning, so a new child joins their level.
        gaps = np.add.reduceat((own - priors[children]) * had, starts)
        level = gaps / np.add.reduceat(had.astype(int), starts).clip(1)
        priors[children[~had]] = (own - level.repeat(counts))[~had]
    return forks.stored_priors(priors)


def _scale(forks: Forks, fit: ScoringFit, questions: list[_Question], read: ReadTrees) -> float:
    trees = [_tree(forks, q.prompt, forks_on_way(forks, q.target)) for q in questions]
    pairs = zip(questions, read(trees), strict=True)
    return fit_scale(forks.catalog, fit, [Case(q.history, q.target, z) for q, z in pairs])


def _groups(forks: Forks, wanted: set[int]) -> Iterator[list[int]]:
    """Yield the wanted forks in groups that fill a pass, each with its ancestors and in order."""
    ways = sorted([*reversed([*_up_from(forks, node)])] for node in wanted)
    group, tokens = set[int](), 0
    for way in ways:
        if tokens >= _TREE_TOKENS:
            yield sorted(group)
            group, tokens = set(), 0
        tokens += sum(forks.run_lengths[node] for node in way if node not in group)
        group.update(way)
    if group:
        yield sorted(group)


def _up_from(forks: Forks, node: int) -> Iterator[int]:
    while node != ROOT:
        yield node
        node = forks.trie.parent.item(node)
    yield ROOT


def _tree(forks: Forks, prompt: list[int], nodes: list[int]) -> TokenTree:
    """Return the tree that asks for the children of `nodes`, which start with the root."""
    tokens, parents, tips = list[int](), list[int](), dict[int, int]()
    for node in nodes:
        run = prompt if node == ROOT else forks.run(node)
        parents += [tips.get(forks.trie.parent.item(node), START)]
        parents += range(len(tokens), len(tokens) + len(run) - 1)
        tokens += run
        tips[node] = len(tokens) - 1
    children, counts = forks.trie.children(np.array(nodes))
    asked = np.zeros(len(tokens), np.int64)
    asked[[*tips.values()]] = counts
    return TokenTree(tokens, parents, asked, forks.trie.token[children])
