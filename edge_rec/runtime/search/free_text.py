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
from edge_rec.runtime.engines.base import Capacity
from edge_rec.runtime.files.bundle import Bundle
from edge_rec.runtime.files.gguf_file import GgufFile
from edge_rec.runtime.files.tokenizer import FileTokenizer
from edge_rec.runtime.options import ServingOptions
from edge_rec.runtime.search.paths import item_scores
from edge_rec.runtime.search.searcher import Recommendation, Request, recommendations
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
    text: str
    matched: MatchedList


class ListWriter:
    """Writes lists of `serving.k` titles, freely or held to the catalogue, one at a time."""

    def __init__(
        self, file: GgufFile, prompter: Prompter, fit: ScoringFit, serving: ServingOptions
    ) -> None:
        """`prompter` is the `list_prompter` for the same `serving`."""
        self.prompter, self.serving, catalog = prompter, serving, prompter.catalog
        self._k, self._budget = serving.k, serving.list_tokens
        self._scorer = scorer_for(prompter, fit.under(serving.scoring))
        self._tokenizer = tokenizer = FileTokenizer(file)
        capacity = Capacity(prompter.longest_sequence + self._budget, 1)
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
        written, catalog = self.write(request), self.prompter.catalog
        items = catalog.numbers(written.matched.items[:k])
        scored = zip(items, self.first_line_scores(written, items), strict=True)
        return recommendations(catalog, scored), written.prompt

    def write(self, request: Request) -> WrittenList:
        prompt = self.prompter.prompt(request.history)
        write = self._write_held if self.serving.search == "held-list" else self._write_freely
        return WrittenList(request, prompt, *write(prompt.tokens, request))

    def first_line_scores(self, latest: WrittenList, items: Sequence[int]) -> list[float]:
        """Return each item's log-probability as the first line of the latest list."""
        prompt, scorer = latest.prompt.tokens, self._scorer.after(latest.request.history)
        known = max(0, min(self.engine.next_node, len(prompt) - 1))
        return item_scores(self.engine, scorer, prompt, items, known)

    def _write_freely(self, prompt: list[int], request: Request) -> tuple[str, MatchedList]:
        """Decode until the model stops, has listed K entries or runs out of tokens."""
        written, catalog = list[int](), self.prompter.catalog
        for token in self.engine.greedy(prompt, self._budget):
            if self._tokenizer.ends_text(token):
                break
            written.append(token)
            if "\n" in self._tokenizer.decode([token]):
                whole_lines = self._text(written).rpartition("\n")[0]
                if has_whole_list(whole_lines, self._k):
                    break
        text, history = self._text(written), [catalog.ids[item] for item in request.history]
        barred = {catalog.ids[item] for item in (*catalog.withdrawn, *request.excluded)}
        return text, self._matcher.match(text, self._k, history, barred)

    def _write_held(self, prompt: list[int], request: Request) -> tuple[str, MatchedList]:
        """Write a list whose lines are constrained to titles that are not listed yet."""
        self.engine.rewind(0)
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
