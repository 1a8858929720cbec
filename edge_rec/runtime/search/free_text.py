"""Have a model write its whole top-K list as text, by greedy decoding."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from edge_rec.core.errors import UserError
from edge_rec.core.provenance import Provenance
from edge_rec.data.dataset import Dataset
from edge_rec.lists.answers import has_whole_list
from edge_rec.prompts.encoding import build_prompter, continuing
from edge_rec.prompts.prompter import Prompter
from edge_rec.prompts.spec import BOUGHT, PromptSpec
from edge_rec.prompts.trie import ROOT, Allowed
from edge_rec.runtime.engines import open_engine
from edge_rec.runtime.engines.base import Capacity
from edge_rec.runtime.files.bundle import Bundle
from edge_rec.runtime.files.gguf_file import GgufFile
from edge_rec.runtime.files.tokenizer import FileTokenizer
from edge_rec.runtime.options import ServingOptions
from edge_rec.runtime.search.paths import PlainScoring, scoring_of

FIRST_NUMBER = "1. "
LIST_REQUEST = (
    f"{BOUGHT}\nRecommend the %d items that they are most likely to buy next, best first. "
    "Answer with a numbered list of titles and nothing else."
)


class ListWriter:
    """Writes lists with a model. `prompter` is a `list_prompter` for the same number of `tokens`.

    It lives as long as the process that serves it, so it has nothing to close.
    """

    def __init__(
        self, file: GgufFile, prompter: Prompter, serving: ServingOptions, tokens: int
    ) -> None:
        self._prompter, self._k, self._budget = prompter, serving.k, tokens
        self._scoring = scoring_of(prompter.catalog, serving.scoring)
        self._trie = self._scoring.trie
        capacity = Capacity(prompter.longest_sequence + tokens, 1)
        self._tokenizer = FileTokenizer(file)
        self.engine = open_engine(file, capacity, serving)
        numbered = prompter.spec.closing.endswith(FIRST_NUMBER)
        numbers = [f"{line}." if numbered else "" for line in range(1, self._k + 2)]
        self._start = numbers[0]
        self._next_numbers = continuing("\n", numbers[1:], self._tokenizer, control=False)

    def write(self, prompt: list[int]) -> str:
        """Return what the model writes until it stops, lists K entries or runs out of tokens."""
        written: list[int] = []
        for token in self.engine.greedy(prompt, self._budget):
            if self._tokenizer.ends_text(token):
                break
            written.append(token)
            if "\n" in self._tokenizer.decode([token]):
                whole_lines = self._text(written).rpartition("\n")[0]
                if has_whole_list(whole_lines, self._k):
                    break
        return self._text(written)

    def write_held(
        self, prompt: list[int], history: list[int], excluded: Collection[int]
    ) -> tuple[list[int], str]:
        """Return the items and text of a list whose lines are constrained to unlisted titles."""
        self.engine.rewind(0)
        sequence, items, scoring = list(prompt), list[int](), self._scoring.after(history)
        for number in self._next_numbers:
            allowed = Allowed(self._trie, [*excluded, *items])
            exhausted = not allowed.counts(np.array([ROOT]))[1][0]
            if exhausted or len(items) >= self._k or len(sequence) - len(prompt) > self._budget:
                break
            leaf = self._write_title(sequence, allowed, scoring)
            items += [i for i, _ in scoring.shares.best_items([(leaf, 0)], allowed, self._k)]
            sequence += number
        return items[: self._k], self._text(sequence[len(prompt) :]).rpartition("\n")[0]

    def _write_title(self, sequence: list[int], allowed: Allowed, scoring: PlainScoring) -> int:
        """Add one title to `sequence`, and return its trie node. Only a choice runs the model."""
        engine, node, start = self.engine, ROOT, len(sequence)
        while not allowed.counts(np.array([node]))[0][0]:
            children, _ = self._trie.children(np.array([node]))
            scores = np.where(np.add(*allowed.counts(children)) > 0, 0, -np.inf)
            if np.isfinite(scores).sum() > 1:
                unread = sequence[engine.next_node :]
                logits = engine.follow(unread, engine.next_node - 1, self._trie.token[children])
                scores += scoring.of_children(children, logits)
            node = int(children[scores.argmax()])
            sequence += scoring.tokens_to(node)
        sequence[start:] = self._prompter.catalog.paths[self._trie.items_at(node)[0]]
        return node

    def first_line_scores(
        self, prompt: list[int], history: list[int], items: list[int]
    ) -> list[float]:
        """Return each item's log-probability as the first line after the latest `prompt`."""
        known = max(0, min(self.engine.next_node, len(prompt) - 1))
        return self._scoring.after(history).of_items(self.engine, prompt, items, known)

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


def list_prompter(
    file: GgufFile, bundle: Bundle, dataset: Dataset, template: str | None, k: int, tokens: int
) -> Prompter:
    """Build a prompter that asks for a whole list of up to `tokens` tokens, a title on each line.

    A chat model is asked for a numbered list, and given its first number. Any other model
    just carries on with its history.
    """
    spec, context = bundle.prompter.spec, bundle.prompter.context
    check_writes_lists(file.path, spec, bundle.provenance, held=True)
    if bundle.provenance.get("trimmed_from"):
        raise UserError(f"{file.path} has a trimmed vocabulary, which cannot write free text.")
    if tokens >= context:
        raise UserError(f"--list-tokens {tokens} does not fit the model's context of {context}.")
    with FileTokenizer(file) as tokenizer:
        if template is None:
            chat = None if "training" in bundle.provenance else tokenizer.chat
            template = chat.wrap(LIST_REQUEST % k) + FIRST_NUMBER if chat else spec.template
        spec = replace(spec, template=template, terminator="\n")
        prompter = build_prompter(spec, dataset, tokenizer, context - tokens)
        paths, titles = prompter.catalog.paths, prompter.catalog.titles
        if spec.title_tokens:  # The model has learned to write these, and not the whole titles.
            titles = [tokenizer.decode(paths[item]).strip() for item in range(len(paths))]
    own = bundle.prompter.catalog
    offered = set(own.ids).difference(own.ids[number] for number in own.withdrawn)
    withdrawn = [number for number, item in enumerate(prompter.catalog.ids) if item not in offered]
    same = spec == bundle.prompter.spec and np.array_equal(
        prompter.catalog.paths.tokens, own.paths.tokens
    )
    catalog = replace(prompter.catalog, titles=titles, withdrawn=np.array(withdrawn, np.int64))
    return replace(
        prompter,
        catalog=replace(catalog, fit=own.fit if same else None, repeats=own.repeats),
    )
