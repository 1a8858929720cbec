"""What evaluation needs of a recommender, and a language model under beam search as one."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from edge_rec.prompts.prompter import Prompter
from edge_rec.runtime.bundle import read_bundle
from edge_rec.runtime.gguf_file import read_gguf
from edge_rec.runtime.options import Serving
from edge_rec.runtime.searcher import Ranking, Searcher


class Ranker(Protocol):
    def rank(self, history: Sequence[str], exclude_seen: bool) -> list[str]:
        """The top K items. This is the request that is timed, and it never sees the target."""

    def details(self, target: str) -> dict[str, Any]:
        """More keys for the line of the user just ranked."""

    def describe(self) -> dict[str, Any]:
        """Keys for the run's summary."""


class BeamRanker:
    _latest: Ranking

    def __init__(self, path: Path, prompter: Prompter | None, serving: Serving) -> None:
        """Without a `prompter`, the file brings its own."""
        file = read_gguf(path)
        self._searcher = Searcher(file, prompter or read_bundle(file).prompter, serving)

    def rank(self, history: Sequence[str], exclude_seen: bool) -> list[str]:
        self._latest = self._searcher.rank(history, exclude_seen=exclude_seen)
        return [item.id for item in self._latest.items]

    def details(self, target: str) -> dict[str, Any]:
        path_rank, target_score = self._searcher.place_of(target, self._latest)
        return {
            "scores": [item.score for item in self._latest.items],
            "target_score": target_score,
            "path_rank": path_rank,
            "prompt_tokens": len(self._latest.prompt.tokens),
            "dropped_items": self._latest.prompt.dropped,
        }

    def describe(self) -> dict[str, Any]:
        return {"engine": self._searcher.engine.name}
