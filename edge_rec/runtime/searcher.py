"""An engine and a catalogue, ready to turn histories into top-K lists."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from edge_rec.core.machine import default_threads
from edge_rec.prompts.prompter import Prompt, Prompter
from edge_rec.prompts.trie import Allowed, Trie
from edge_rec.runtime.engine import Capacity, Engine
from edge_rec.runtime.ggml_engine import GgmlEngine
from edge_rec.runtime.gguf_file import GgufFile
from edge_rec.runtime.llama_engine import MOST_BRANCHES, LlamaEngine
from edge_rec.runtime.native import F16, F32
from edge_rec.runtime.options import EngineName, Serving
from edge_rec.runtime.search import Prompted, beam_search, capacity_for, path_score, read_prompt


@dataclass(frozen=True)
class Recommendation:
    id: str
    title: str
    score: float
    """The item's log-probability."""


@dataclass(frozen=True)
class Ranking:
    items: list[Recommendation]
    paths: list[tuple[int, float]]
    """The best distinct paths, as trie nodes with their scores. Several items can share one."""
    prompt: Prompt
    prompted: Prompted


def open_engine(
    file: GgufFile, capacity: Capacity, name: EngineName | None = None, threads: int | None = None
) -> Engine:
    """llama.cpp itself where it can serve the file, unless `name` says otherwise."""
    if name is None:
        name = "ggml" if file.factored or capacity.branches > MOST_BRANCHES else "llama"
    # An f32 file is a reference, so its cache rounds nothing either.
    exact = all(tensor.type == F32 for tensor in file.tensors.values())
    engine = GgmlEngine if name == "ggml" else LlamaEngine
    return engine(file, capacity, threads or default_threads(), F32 if exact else F16)


class Searcher:
    """Its engine has room for lists of up to `serving.k` items."""

    def __init__(self, file: GgufFile, prompter: Prompter, serving: Serving) -> None:
        self.prompter, self.serving = prompter, serving
        self._trie = Trie(prompter.catalog.paths)
        capacity = capacity_for(self._trie, prompter.longest_prompt, serving.beams, serving.k)
        self.engine = open_engine(file, capacity, serving.engine, serving.threads)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.engine.close()

    def rank(self, history: Sequence[str], *, exclude_seen: bool = False) -> Ranking:
        """The top K for a history of item ids, oldest first."""
        seen = self.prompter.catalog.numbers(history)
        return self.search(seen, seen if exclude_seen else (), self.serving.k)

    def search(self, history: Sequence[int], excluded: Sequence[int], k: int) -> Ranking:
        """The same, in catalogue numbers. The history must not be empty."""
        catalog, prompt = self.prompter.catalog, self.prompter.prompt(history)
        allowed = Allowed(self._trie, excluded)
        prompted = read_prompt(self.engine, self._trie, prompt.tokens)
        paths = beam_search(self.engine, self._trie, prompted, allowed, self.serving.beams, k)
        scored = [(item, score) for node, score in paths for item in allowed.items_at(node)]
        items = [Recommendation(catalog.ids[i], catalog.titles[i], s) for i, s in scored[:k]]
        return Ranking(items, paths, prompt, prompted)

    def place_of(self, item: str, ranking: Ranking) -> tuple[int | None, float]:
        """The rank of an item's path among the distinct paths found, if it is one, and its score.

        `ranking` must be the latest one, whose prompt the engine still holds.
        """
        [number] = self.prompter.catalog.numbers([item])
        for rank, (node, score) in enumerate(ranking.paths, 1):
            if node == self._trie.leaf[number]:
                return rank, score
        path = self.prompter.catalog.paths[number]
        return None, path_score(self.engine, self._trie, ranking.prompted, path)
