"""A dataset: each user's items in time order, and what is known of the items."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from edge_rec.core.reading import digest


@dataclass(frozen=True)
class Dataset:
    """Users and items keep the source's own ids, as strings."""

    name: str
    sequences: Mapping[str, tuple[str, ...]]
    titles: Mapping[str, str] = field(default_factory=dict)
    descriptions: Mapping[str, str] = field(default_factory=dict)
    codes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    synthetic: bool = False

    @property
    def label(self) -> str:
        return f"{self.name} (synthetic)" if self.synthetic else self.name

    @cached_property
    def occurring(self) -> frozenset[str]:
        """The items that are in somebody's sequence."""
        return frozenset().union(*self.sequences.values())

    @cached_property
    def items(self) -> tuple[str, ...]:
        """Every item, in an order that no file's layout affects: "9" comes before "10"."""
        known = self.occurring.union(self.titles, self.codes)
        return tuple(sorted(known, key=lambda item: (len(item), item)))

    @cached_property
    def sequences_digest(self) -> str:
        """Two runs can be paired only if this is the same for both."""
        return digest(dict(self.sequences))
