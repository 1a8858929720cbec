"""Fits the weights of the repeat term, by the likelihood of the validation targets.

The model reads each case once. After that, only the forks on a target's path matter, and at each
of them only the children that hold a seen item. With p those children's probabilities, f their
factors and r the probability of the others, a fork adds log f(taken) − log(r + Σ p·f).
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor
from transformers import PreTrainedModel

from edge_rec.core import progress
from edge_rec.data.split import held_out
from edge_rec.distill.answers import Answers
from edge_rec.distill.examples import answer_example, as_tensors
from edge_rec.distill.forward import autocast
from edge_rec.distill.job import TrainingJob
from edge_rec.prompts.catalog import Ints
from edge_rec.prompts.trie import ROOT, Trie
from edge_rec.scoring.fit import REPEAT_FEATURES, RepeatFit
from edge_rec.scoring.forks import Floats, log_softmax_by_group
from edge_rec.scoring.repeats import repeat_terms, seen_items
from edge_rec.scoring.torch_twin import log_factors, terms_of

_MOST_CASES, _MOST_HISTORY_ITEMS, _MOST_LOGITS = 4096, 500_000, 7 * 10**7
_FEWEST_CASES = 32
"""The cases that are read whatever the time. Fewer cannot lower the model's weight."""
_CASES_AT_ONCE, _LOGITS_AT_ONCE = 64, 10**6
_TOKENS_AT_ONCE = 1024
_MODEL_WEIGHTS = (1.0, 0.6, 0.35, 0.2)
_STANDARD_ERRORS, _CUTOFF = 2.0, 10
_STEPS = 40
_RIDGE, _RIDGE_OF_MEAN = 0.2, 1e-4
"""The mean term is almost free, so that it can rule seen items out."""
_RIDGE_OF_LEARNED = 25.0
"""A weight that training has learned is taken to be right within about 0.14."""
_ENOUGH_REPEATS = 2 * REPEAT_FEATURES


class _Read(NamedTuple):
    """The cases that were read, with the R forks on their first targets' paths."""

    histories: list[list[int]]
    targets: list[list[int]]
    states: Tensor
    rows: Ints
    """(R,): the case of each."""
    nodes: Ints
    """(R,): the child that the target takes."""


class _Choices(NamedTuple):
    """All the items of an order choose at the first fork. Only its first chooses at later ones."""

    forks: Ints
    nodes: Ints
    shares: Floats
    """The shares of one fork's choices add up to 1."""


class _Scores(NamedTuple):
    """The log-probabilities of all the children of some forks, end to end."""

    forks: slice
    scores: Floats
    starts: Ints
    offsets: Ints
    """A child's place in `scores` is its node's number plus its fork's offset."""

    def find(self, forks: Ints, nodes: Ints) -> tuple[NDArray[np.bool_], Ints]:
        """Return a mask of the `nodes` whose fork is here, and their indices in `scores`."""
        here = (forks >= self.forks.start) & (forks < self.forks.stop)
        return here, self.offsets[forks[here] - self.forks.start] + nodes[here]


def fit_repeat_term(
    model: PreTrainedModel, job: TrainingJob, learned: RepeatFit | None = None
) -> RepeatFit:
    """Return the fit, from as many validation cases as the job has time for.

    An LLM has time for a few hundred cases. If those hold too few repeats to determine the weights,
    the fit stays near the term that the model has `learned` with.

    The model's weight is lowered for as long as that measurably raises NDCG. The likelihood is
    mostly about a list's tail, and would lower it where that harms the top.
    """
    answers = job.answers
    likelihood = _Likelihood(model, answers, _read_cases(model, answers, job), learned)
    best = likelihood.fitted(_MODEL_WEIGHTS[0])
    gains = likelihood.gains(best)
    for model_weight in _MODEL_WEIGHTS[1:] if len(gains) >= _FEWEST_CASES else ():
        changes = likelihood.gains(tried := likelihood.fitted(model_weight)) - gains
        if changes.mean() <= _STANDARD_ERRORS * changes.std() / math.sqrt(len(changes)):
            break
        best, gains = tried, gains + changes
    return best


class _Likelihood:
    def __init__(
        self, model: PreTrainedModel, answers: Answers, read: _Read, learned: RepeatFit | None
    ) -> None:
        trie, catalog = answers.trie, answers.prompter.catalog
        self._answers, self._read, self._counts = answers, read, answers.scorer.counts
        self._head = model.lm_head.weight[answers.tokens].detach().float().cpu()
        self._seen = seen = seen_items(catalog, read.histories)
        self._nodes, self._leaves = self._counts.along_paths(seen), self._counts.at_leaves(seen)
        self._choices = choices = _choices(trie, read)
        self._found, self._forks = self._nodes.among_children(
            trie.parent, read.rows, trie.parent[read.nodes]
        )
        chosen = sparse.csr_array((choices.shares, choices[:2]), (len(read.nodes), len(trie.token)))
        self._taken = torch.from_numpy(chosen[self._forks, self._nodes.nodes[self._found]])
        first = np.array([targets[0] for targets in read.targets])
        self._is_target = seen.items == first[seen.rows]
        self._is_its_leaf = self._leaves.nodes == trie.leaf[first][self._leaves.rows]
        # Centred features are far less correlated, so the optimum is reached in fewer steps.
        self._centre = torch.from_numpy(seen.features.mean(0))
        self._centre[0] = 0
        self._latent = torch.zeros(REPEAT_FEATURES, dtype=torch.float64, requires_grad=True)
        self._start = torch.zeros(REPEAT_FEATURES, dtype=torch.float64)
        self._ridges = torch.tensor([_RIDGE_OF_MEAN] + [_RIDGE] * (REPEAT_FEATURES - 1))
        if learned and self._is_target.sum() < _ENOUGH_REPEATS:
            self._start += torch.tensor(learned.weights)
            self._ridges[:] = _RIDGE_OF_LEARNED

    def _weights(self) -> Tensor:
        constant = self._latent[0] - self._centre @ self._latent
        return self._start + torch.cat([constant[None], self._latent[1:]])

    def fitted(self, model_weight: float) -> RepeatFit:
        """Return the weights of the greatest likelihood at a `model_weight`."""
        (chances, rest), latent = self._probabilities(model_weight), self._latent
        optimizer = torch.optim.LBFGS([latent], max_iter=_STEPS, line_search_fn="strong_wolfe")
        forks, cases = torch.from_numpy(self._forks), len(self._read.histories)

        def loss() -> Tensor:
            optimizer.zero_grad()
            terms = terms_of(self._seen, self._weights())
            factors = log_factors(self._nodes, terms)[self._found]
            totals = rest.index_add(0, forks, chances * factors.exp())
            at_forks = totals.log().sum() - self._taken @ factors
            of_leaves = log_factors(self._leaves, terms)
            in_leaves = of_leaves[self._is_its_leaf].sum() - terms[self._is_target].sum()
            ridge = (self._ridges * latent.square()).sum()
            (mean := (at_forks + in_leaves + ridge) / cases).backward()
            return mean.detach()

        optimizer.step(loss)
        return RepeatFit([round(weight, 4) for weight in self._weights().tolist()], model_weight)

    def gains(self, fit: RepeatFit) -> Floats:
        """Return each case's NDCG at the first fork, which with one token an item is its NDCG."""
        read, choices, trie = self._read, self._choices, self._answers.trie
        factors = self._nodes.log_factors(repeat_terms(self._seen, fit.weights))[self._found]
        first_level, gains = trie.children(np.array([ROOT]))[0], np.zeros(len(read.histories))
        is_first, seen = trie.parent[read.nodes] == ROOT, self._nodes.nodes[self._found]
        for part in self._scores(fit.model_weight):
            here, places = part.find(self._forks, seen)
            part.scores[places] += factors[here]
            firsts = part.scores[part.offsets[is_first[part.forks], None] + first_level]
            best = -np.partition(-firsts, min(_CUTOFF, len(first_level)) - 1)
            first_forks = np.where(is_first[choices.forks], choices.forks, -1)
            here, places = part.find(first_forks, choices.nodes)
            cases = read.rows[choices.forks[here]]
            rivals = best[read.rows[part.forks][is_first[part.forks]].searchsorted(cases), :_CUTOFF]
            ranks = 1 + (rivals > part.scores[places, None]).sum(1)
            np.add.at(gains, cases, (ranks <= _CUTOFF) / np.log2(1 + ranks))
        ideal = (1 / np.log2(np.arange(2, _CUTOFF + 2))).cumsum()
        return gains / ideal[np.minimum([*map(len, read.targets)], _CUTOFF) - 1]

    def _probabilities(self, model_weight: float) -> tuple[Tensor, Tensor]:
        """Return each seen child's probability, and that of each fork's other children."""
        chances, rest = np.zeros(len(self._found)), np.zeros(len(self._read.nodes))
        for part in self._scores(model_weight):
            here, places = part.find(self._forks, self._nodes.nodes[self._found])
            found = np.exp(part.scores)
            chances[here], found[places] = found[places], 0
            rest[part.forks] = np.add.reduceat(found, part.starts)
        return torch.from_numpy(chances), torch.from_numpy(rest + 1e-30)

    def _scores(self, model_weight: float) -> Iterator[_Scores]:
        answers, read, trie = self._answers, self._read, self._answers.trie
        column_of = answers.tokens.searchsorted(trie.token)
        at_once = max(1, _LOGITS_AT_ONCE // len(answers.tokens))
        for start in range(0, len(read.nodes), at_once):
            nodes = read.nodes[forks := slice(start, start + at_once)]
            logits = (read.states[forks] @ self._head.T).numpy()
            children, counts = trie.children(trie.parent[nodes])
            own = logits[np.arange(len(nodes)).repeat(counts), column_of[children]]
            own = answers.scorer.model_scores(children, counts, own)
            scores = self._counts.weighted(children, own, model_weight)
            log_p, starts = log_softmax_by_group(scores, counts), counts.cumsum() - counts
            yield _Scores(forks, log_p, starts, starts - children[starts])


def _choices(trie: Trie, read: _Read) -> _Choices:
    chosen = []
    for fork, (row, node) in enumerate(zip(read.rows.tolist(), read.nodes.tolist(), strict=True)):
        is_first = trie.parent[node] == ROOT
        nodes = [trie.way_to(target)[0] for target in read.targets[row]] if is_first else [node]
        chosen += [(fork, each, 1 / len(nodes)) for each in nodes]
    return _Choices(*map(np.array, zip(*chosen, strict=True)))


@torch.no_grad()
def _read_cases(model: PreTrainedModel, answers: Answers, job: TrainingJob) -> _Read:
    prompter, numbers = job.prompter, job.prompter.catalog.known_numbers
    most = int(np.clip(_MOST_LOGITS // len(answers.tokens), _FEWEST_CASES, _MOST_CASES))
    cases = held_out(job.dataset, "valid", most, job.seed)
    histories, targets, states, rows, nodes = [], [], [], [], []
    allowed = max(job.budget.seconds_left, 1e-9)
    halved = any(weight.dtype == torch.bfloat16 for weight in model.parameters())
    at_once = int(np.clip(_TOKENS_AT_ONCE // prompter.longest_sequence, 1, _CASES_AT_ONCE))
    with progress.task("Fitting the repeat term", 100, "%") as update:
        for start in range(0, len(cases), at_once):
            part = cases[start : start + at_once]
            pasts = [numbers(case.history) for case in part]
            wanted = [numbers(case.targets) for case in part]
            batch = [answer_example(prompter, h, t[0]) for h, t in zip(pasts, wanted, strict=True)]
            at, tokens = answers.positions(batch), as_tensors(batch, model.device)[0]
            with autocast(model.device.type, halved):
                found = model.eval().model(tokens, use_cache=False).last_hidden_state
            states.append(found[at.counted].float().cpu())
            rows.append(start + at.counted.nonzero()[:, 0].numpy())
            nodes.append(at.nodes)
            histories += pasts
            targets += wanted
            spent = 1 - job.budget.seconds_left / allowed
            done = min(max(len(histories) / len(cases), spent), 1)
            update(100 * done, f"{len(histories):,} cases")
            is_enough = spent >= 1 or sum(map(len, histories)) > _MOST_HISTORY_ITEMS
            if is_enough and len(histories) >= _FEWEST_CASES:
                break
    return _Read(histories, targets, torch.cat(states), *map(np.concatenate, (rows, nodes)))
