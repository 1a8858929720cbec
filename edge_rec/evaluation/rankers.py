"""What evaluation needs of a recommender, and a language model as one."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from edge_rec.data.dataset import Messages
from edge_rec.evaluation.runs.records import (
    LineDetails,
    WorkerFacts,
)
from edge_rec.evaluation.text_lists import text_details
from edge_rec.lists.matching import KINDS, MatchedList, Matcher
from edge_rec.prompts.own_prompts import OwnPrompts
from edge_rec.prompts.prompter import Prompt, Prompter
from edge_rec.runtime.bindings.ggml import cpu_features
from edge_rec.runtime.files.bundle import read_prompter
from edge_rec.runtime.files.gguf_file import read_gguf
from edge_rec.runtime.options import ServingOptions
from edge_rec.runtime.search.free_text import ListWriter
from edge_rec.runtime.search.searcher import Ranking, Request, Searcher


class Question(NamedTuple):
    """This is a case without its targets."""

    history: Sequence[str]
    candidates: Sequence[str] | None = None
    messages: Messages = ()


class Ranker(Protocol):
    def rank(self, questions: Sequence[Question], exclude_seen: bool) -> list[list[str]]:
        """Return each one's top K items. This request is timed, and it sees no target."""

    def details(self, targets: Sequence[str]) -> list[LineDetails]:
        """Return more keys for the lines of the users just ranked."""

    def describe(self) -> WorkerFacts:
        """Return keys for the run's summary."""


def start_no_gpu_unless_asked(serving: ServingOptions) -> None:
    """Keep Metal from starting with llama.cpp, which would count towards the memory."""
    if not serving.gpu_layers:
        os.environ["GGML_METAL_DEVICES"] = "0"


class SearchRanker:
    _latest: list[Ranking | None]
    """None is a user with no known item in their history, who gets the most popular ones."""

    def __init__(
        self, prompter: Prompter | None, own: OwnPrompts | None, serving: ServingOptions, path: Path
    ) -> None:
        """Without a `prompter`, the file brings its own."""
        start_no_gpu_unless_asked(serving)
        file, self._own, longest = read_gguf(path), own, own.longest if own else 0
        self._searcher = Searcher(
            file, prompter or read_prompter(file), serving, own_tokens=longest
        )

    def rank(self, questions: Sequence[Question], exclude_seen: bool) -> list[list[str]]:
        searcher = self._searcher
        requests = [self._request(question, exclude_seen) for question in questions]
        catalog, k = searcher.prompter.catalog, searcher.serving.k
        usable = [request for request in requests if request.history]
        found = iter(searcher.search(usable, k) if usable else ())
        self._latest = [next(found) if request.history else None for request in requests]

        def popular(request: Request) -> list[str]:
            barred = np.isin(np.arange(len(catalog.ids)), request.excluded)
            return [catalog.ids[number] for number, _ in catalog.most_popular(barred, k)]

        return [
            [item.id for item in ranking.items] if ranking else popular(request)
            for ranking, request in zip(self._latest, requests, strict=True)
        ]

    def _request(self, question: Question, exclude_seen: bool) -> Request:
        catalog = self._searcher.prompter.catalog
        seen = catalog.known_numbers(question.history)
        prompt = None
        if self._own and question.messages:
            prompt = Prompt(self._own.tokens(question.messages), seen, 0)
        if question.candidates is None:
            return Request(seen, seen if exclude_seen else (), prompt)
        barred = np.ones(len(catalog.ids), bool)
        barred[catalog.known_numbers(question.candidates)] = False
        barred[seen] |= exclude_seen
        return Request(seen, barred.nonzero()[0].tolist(), prompt)

    def details(self, targets: Sequence[str]) -> list[LineDetails]:
        catalog = self._searcher.prompter.catalog
        details: list[LineDetails] = [
            {
                "scores": [item.score for item in ranking.items],
                "path_rank": None,
                "proven": ranking.found.proven,
                "prompt_tokens": len(ranking.prompt.tokens),
                "search_tokens": ranking.found.tokens,
                "dropped_items": ranking.prompt.dropped,
                "prompt_ms": round(1000 * ranking.prompt_seconds, 4),
            }
            if ranking
            else {"prompt_tokens": 0, "search_tokens": 0}
            for ranking in self._latest
        ]
        known = {
            n: ranking
            for n, ranking in enumerate(self._latest)
            if ranking and targets[n] in catalog
        }
        places = self._searcher.places_of([targets[n] for n in known], [*known.values()])
        for n, place in zip(known, places, strict=True):
            details[n]["path_rank"], details[n]["target_score"] = place
        return details

    def describe(self) -> WorkerFacts:
        return {"engine": self._searcher.engine.name, "cpu_features": cpu_features()}


class ListRanker:
    """It takes one user at a time."""

    def __init__(
        self,
        prompter: Prompter,
        unknown: frozenset[str],
        serving: ServingOptions,
        tokens: int,
        held: bool,
        path: Path,
    ) -> None:
        self._prompter, self._catalog, self._held = prompter, prompter.catalog, held
        self._k, self._unknown = serving.k, unknown
        start_no_gpu_unless_asked(serving)
        self._writer = ListWriter(read_gguf(path), prompter, serving, tokens)
        self._withdrawn = {self._catalog.ids[number] for number in self._catalog.withdrawn}
        self._matcher = Matcher(dict(zip(self._catalog.ids, self._catalog.titles, strict=True)))

    def rank(self, questions: Sequence[Question], exclude_seen: bool) -> list[list[str]]:
        [history] = (question.history for question in questions)
        # A prompt needs an item, so a history of unknown ones keeps its last.
        seen = self._catalog.numbers([i for i in history if i not in self._unknown] or history[-1:])
        self._seen, self._prompt = seen, self._prompter.prompt(seen)
        if self._held:
            excluded = seen if exclude_seen else ()
            numbers, self._text = self._writer.write_held(self._prompt.tokens, seen, excluded)
            items = [self._catalog.ids[number] for number in numbers]
            counts = dict.fromkeys(KINDS, 0) | {"exact": len(self._text.splitlines())}
            repeats = len({self._catalog.titles[n] for n in set(numbers).intersection(seen)})
            self._matched = MatchedList(items, [*items], items, counts, repeats)
        else:
            self._text = self._writer.write(self._prompt.tokens)
            barred = self._withdrawn.union(history if exclude_seen else ())
            self._matched = self._matcher.match(self._text, self._k, history, barred)
        self._items = self._matched.items
        return [self._items]

    def details(self, targets: Sequence[str]) -> list[LineDetails]:
        numbers = self._catalog.numbers([*self._items, *(t for t in targets if t in self._catalog)])
        scores = self._writer.first_line_scores(self._prompt.tokens, self._seen, numbers)
        details: LineDetails = {
            "scores": scores[: len(self._items)],
            **text_details(self._text, self._matched, targets[0]),
            "prompt_tokens": len(self._prompt.tokens),
            "dropped_items": self._prompt.dropped,
        }
        if len(scores) > len(self._items):
            details["target_score"] = scores[-1]
        return [details]

    def describe(self) -> WorkerFacts:
        return {"engine": self._writer.engine.name, "cpu_features": cpu_features()}
