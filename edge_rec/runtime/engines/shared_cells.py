"""A tree of tokens for a model with attention alone: branches share their cells of the KV cache."""

from collections.abc import Iterator, Sequence

from edge_rec.runtime.engines.base import START, Outputs
from edge_rec.runtime.engines.llama_sequences import Sequences


class SharedCells:
    """Each branch is a sequence. `positions` is the engine's own list, by node."""

    def __init__(self, sequences: Sequences, positions: list[int]) -> None:
        self._sequences, self._positions = sequences, positions
        self._paths: dict[int, list[int]] = {}
        """The nodes of each sequence in use, from the first token to its tip."""

    def _holder(self, node: int, paths: dict[int, list[int]]) -> int | None:
        """Return a sequence among `paths` that passes through `node`."""
        at = self._positions[node]
        return next((s for s, path in paths.items() if len(path) > at and path[at] == node), None)

    def _fork(self, parent: int) -> int:
        """Return a new sequence that shares the cache's cells up to `parent`."""
        free = next((s for s in range(self._sequences.count) if s not in self._paths), None)
        if free is None:
            raise RuntimeError("more branches than the engine's capacity")
        if parent == START:
            self._paths[free] = []
            return free
        source, length = self._holder(parent, self._paths), self._positions[parent] + 1
        if source is None:
            raise RuntimeError(f"node {parent} has been released")
        self._sequences.copy(source, free, length)
        self._paths[free] = self._paths[source][:length]
        return free

    def forward(
        self, first: int, tokens: list[int], parents: list[int], asking: list[bool]
    ) -> Iterator[Outputs]:
        sequences = self._sequences
        tips = {path[-1]: sequence for sequence, path in self._paths.items()}
        rows = zip(tokens, parents, asking, strict=True)
        for node, (token, parent, asks) in enumerate(rows, first):
            sequence = tips.pop(parent, None)
            if sequence is None:
                if parent >= node - sequences.queued:  # It must be in the cache to be shared.
                    yield sequences.decode()
                sequence = self._fork(parent)
            self._paths[sequence].append(node)
            tips[node] = sequence
            sequences.queue(sequence, token, self._positions[node], asks)
        yield sequences.decode()

    def keep(self, nodes: Sequence[int]) -> None:
        kept: dict[int, list[int]] = {}
        for node in sorted(set(nodes), reverse=True):
            if self._holder(node, kept) is None:
                sequence = self._holder(node, self._paths)
                if sequence is None:
                    raise RuntimeError(f"node {node} has been released")
                kept[sequence] = self._paths[sequence][: self._positions[node] + 1]
        if not kept:
            self._sequences.clear()
        for sequence, path in self._paths.items() if kept else ():
            if (length := len(kept.get(sequence, ()))) < len(path):
                self._sequences.cut(sequence, length)
        self._paths = kept
