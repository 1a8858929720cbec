"""Have a model write its whole top-K list as text, by greedy decoding."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from edge_rec.core.errors import UserError
from edge_rec.core.provenance import Provenance
from edge_rec.data.dataset import Dataset
from edge_rec.lists.answers import has_whole_list
from edge_rec.lists.matching import KINDS, MatchedList, Matcher
from edge_rec.prompts.catalog import TokenLists
from edge_rec.prompts.encoding import build_prompter, continuing
from edge_rec.prompts.prompter import Prompt, Prompter
from edge_rec.prompts.spec import BOUGHT, PromptSpec
from edge_rec.prompts.trie import ROOT, Allowed
from edge_rec.runtime.engines import open_engine
from edge_rec.runtime.engines.base import START, Capacity
from edge_rec.runtime.files.bundle import Bundle
from edge_rec.runtime.files.gguf_file import GgufFile
from edge_rec.runtime.files.tokenizer import FileTokenizer
from edge_rec.runtime.options import ServingOptions
from edge_rec.runtime.search.greedy import PromptEnd, generate, prefill
from edge_rec.runtime.search.paths import read_prompt, score_item
from edge_rec.runtime.search.searcher import Recommendation, Request, recommendations
from edge_rec.runtime.search.tasks import SearchTask, run_batched
from edge_rec.scoring.fit import ScoringFit
from edge_rec.scoring.scorer import Scorer, scorer_for

FIRST_NUMBER = "1. "
LIST_REQUEST = (
    f"{BOUGHT}\nRecommend the %d items that they are most likely to buy next, best first. "
    "Answer with a numbered list of titles and nothing else."
)


class WrittenList(NamedTuple):
    request: Request
    prompt: Prompt
    end: PromptEnd
    text: str
    matched: MatchedList


class ListWriter:
    """Writes lists of `serving.k` titles, freely for `serving.batch` users at once, or held."""

    def __init__(
        self, file: GgufFile, prompter: Prompter, fit: ScoringFit, serving: ServingOptions
    ) -> None:
        """`prompter` is the `list_prompter` for the same `serving`."""
        self.prompter, self.serving, catalog = prompter, serving, prompter.catalog
        self._k, self._budget = serving.k, serving.list_tokens
        self._scorer = scorer_for(prompter, fit.under(serving.scoring))
        self._tokenizer = tokenizer = FileTokenizer(file)
        users, longest = serving.batch, prompter.longest_sequence + self._budget
        capacity = Capacity(users * longest, users, users * self._budget, users)
        self.engine = open_engine(file, capacity, serving)
        numbered = prompter.spec.closing.endswith(FIRST_NUMBER)
        self._start, *later = (f"{line}." if numbered else "" for line in range(1, self._k + 2))
        self._next_numbers = continuing("\n", later, tokenizer, control=False)
        titles = [
            title or f"Item {id}" for id, title in zip(catalog.ids, catalog.titles, strict=True)
        ]
        if prompter.spec.title_tokens:  # The model has learned to write these, not whole titles.
            titles = [tokenizer.decode(catalog.paths[n]).strip() for n in range(len(titles))]
        self._matcher = Matcher(dict(zip(catalog.ids, titles, strict=True)))

    def serves(self, k: int) -> bool:
        """Tell whether its lists are long enough for k items."""
        return k <= self._k

    def answer(self, request: Request, k: int) -> tuple[list[Recommendation], Prompt]:
        [written], catalog = self.write([request]), self.prompter.catalog
        items = catalog.numbers(written.matched.items[:k])
        [scores] = self.first_line_scores([written], [items])
        return recommendations(catalog, zip(items, scores, strict=True)), written.prompt

    def write(self, requests: Sequence[Request]) -> list[WrittenList]:
        """Return each request's list. The template's opening stays in the cache between calls."""
        engine, opening = self.engine, self.prompter.pieces.opening
        prompts = [self.prompter.prompt(request.history) for request in requests]
        room = self._budget + self.prompter.longest_path
        longest = max((len(prompt.tokens) for prompt in prompts), default=len(opening))
        engine.grow(self.serving.batch * (longest + room))
        if opening and not engine.next_node:
            engine.follow(opening, START, np.empty(0, np.int64))
        ends = prefill(engine, [prompt.tokens for prompt in prompts], len(opening))
        if self.serving.search == "held-list":
            [request], [prompt] = requests, prompts
            answers = [self._write_held(prompt.tokens, request)]
        else:
            texts = generate(engine, ends, self._budget, self._tokenizer.ends_text, self._is_whole)
            answers = [*map(self._parsed, texts, requests)]
        return [
            WrittenList(request, prompt, end, *answer)
            for request, prompt, end, answer in zip(requests, prompts, ends, answers, strict=True)
        ]

    def first_line_scores(
        self, latest: Sequence[WrittenList], items: Sequence[Sequence[int]]
    ) -> list[list[float]]:
        """Return the log-probabilities of each of the latest lists' `items` as its first line."""
        tasks = [*map(self._first_line_scores, latest, items)]
        held = [written.end.parent for written in latest if written.end.parent != START]
        return run_batched(self.engine, tasks, held)

    def _first_line_scores(
        self, written: WrittenList, items: Sequence[int]
    ) -> SearchTask[list[float]]:
        scorer, scores = self._scorer.after(written.request.history), []
        read = yield from read_prompt(scorer.trie, [written.end.token], written.end.parent)
        prompted = read.scored_by(scorer)
        for item in items:
            scores.append((yield from score_item(scorer, prompted, item)))
        return scores

    def _is_whole(self, written: list[int]) -> bool:
        """Tell whether the last token has ended the line of the K-th entry."""
        ends_line = "\n" in self._tokenizer.decode(written[-1:])
        return ends_line and has_whole_list(self._text(written).rpartition("\n")[0], self._k)

    def _parsed(self, written: list[int], request: Request) -> tuple[str, MatchedList]:
        catalog = self.prompter.catalog
        text, history = self._text(written), [catalog.ids[item] for item in request.history]
        barred = {catalog.ids[item] for item in (*catalog.withdrawn, *request.excluded)}
        return text, self._matcher.match(text, self._k, history, barred)

    def _write_held(self, prompt: list[int], request: Request) -> tuple[str, MatchedList]:
        """Write a list whose lines are constrained to titles that are not listed yet."""
        sequence, items, scorer = list(prompt), list[int](), self._scorer.after(request.history)
        for number in self._next_numbers:
            allowed = Allowed(scorer.trie, [*request.excluded, *items])
            exhausted = not allowed.counts(np.array([ROOT]))[1][0]
            if exhausted or len(items) >= self._k or len(sequence) - len(prompt) > self._budget:
                break
            leaf = self._write_title(sequence, allowed, scorer)
            items += [i for i, _ in scorer.shares.best_items([(leaf, 0)], allowed, self._k)]
            sequence += number
        text, catalog = self._text(sequence[len(prompt) :]).rpartition("\n")[0], scorer.catalog
        ids = [catalog.ids[item] for item in items[: self._k]]
        counts = dict.fromkeys(KINDS, 0) | {"exact": len(text.splitlines())}
        seen = {catalog.titles[item] for item in set(items[: self._k]) & set(request.history)}
        return text, MatchedList(ids, [*ids], ids, counts, len(seen))

    def _write_title(self, sequence: list[int], allowed: Allowed, scorer: Scorer) -> int:
        """Add one title to `sequence`, and return its trie node. Only a choice runs the model."""
        engine, trie, node, start = self.engine, scorer.trie, ROOT, len(sequence)
        while not allowed.counts(np.array([node]))[0][0]:
            children, counts = trie.children(np.array([node]))
            scores = np.where(np.add(*allowed.counts(children)) > 0, 0, -np.inf)
            if np.isfinite(scores).sum() > 1:
                unread = sequence[engine.next_node :]
                outputs = engine.follow(unread, engine.next_node - 1, trie.token[children])
                scores += scorer.of_children(children, counts, outputs)
            node = int(children[scores.argmax()])
            sequence += scorer.run(node)
        sequence[start:] = scorer.catalog.paths[trie.items_at(node)[0]]
        return node

    def _text(self, tokens: list[int]) -> str:
        return self._start + self._tokenizer.decode(tokens)


def check_writes_lists(
    name: object, spec: PromptSpec, provenance: Provenance, *, held: bool
) -> None:
    """Refuse a model that cannot write a list of titles, freely or `held` to the catalogue."""
    if spec.item_format != "title":
        raise UserError(f"A list is written in titles, and {name} writes codes.")
    if not held and (training := provenance.get("training")) and training.get("at_forks"):
        raise UserError(
            f"{name} was tuned to choose among titles, and cannot spell them in free text. Use "
            "--search held-list, or tune its base model with `train --for-lists`."
        )


def list_prompter(file: GgufFile, bundle: Bundle, serving: ServingOptions) -> Prompter:
    """Return the file's prompter with a prompt that asks for a whole list, a title on each line.

    A chat model is asked for a numbered list, and given its first number. Any other model
    just carries on with its history.
    """
    own, template, tokens = bundle.prompter, serving.list_template, serving.list_tokens
    check_writes_lists(file.path, own.spec, bundle.provenance, held=serving.search == "held-list")
    if bundle.provenance.get("trimmed_from"):
        raise UserError(f"{file.path} has a trimmed vocabulary, which cannot write free text.")
    if tokens >= own.context:
        raise UserError(
            f"--list-tokens {tokens} does not fit the model's context of {own.context}."
        )
    ids, context = own.catalog.ids, own.context - tokens
    with FileTokenizer(file) as tokenizer:
        if template is None:
            chat = None if "training" in bundle.provenance else tokenizer.chat
            template = (
                chat.wrap(LIST_REQUEST % serving.k) + FIRST_NUMBER if chat else own.spec.template
            )
        if (spec := replace(own.spec, template=template, terminator="\n")) == own.spec:
            return replace(own, context=context)
        titled = Dataset(file.path.name, {}, dict(zip(ids, own.catalog.titles, strict=True)))
        built = build_prompter(replace(spec, descriptions=False), titled, tokenizer, context)
    order = built.catalog.numbers(ids)
    catalog = replace(own.catalog, paths=TokenLists.of([built.catalog.paths[n] for n in order]))
    # The file has the descriptions only as the tokens of its own mentions.
    source, numbers = (own, range(len(ids))) if spec.descriptions else (built, order)
    mentions = (TokenLists.of([source.mention(n, first=f) for n in numbers]) for f in (False, True))
    return Prompter(spec, built.pieces, catalog, context, *mentions)
