"""A dataset: each user's items in time order, and what is known of the items."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from edge_rec.core.errors import UserError
from edge_rec.core.reading import digest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset:
    """Users and items keep the source's own ids, as strings."""

    name: str
    sequences: Mapping[str, tuple[str, ...]]
    titles: Mapping[str, str] = field(default_factory=dict)
    descriptions: Mapping[str, str] = field(default_factory=dict)
    codes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    synthetic: bool = False
    tied_targets: int | None = None
    """How many test targets have the same time as the item before. Only `prepare` sees times."""
    fetch_texts: Callable[[], "Dataset"] | None = None
    """Set while the titles are still to be downloaded."""

    def with_texts(self, *, needed: bool = True) -> "Dataset":
        """With titles and descriptions, downloaded now if they can be and have not been."""
        if self.fetch_texts is None:
            return self
        try:
            full = self.fetch_texts()
        except UserError as error:
            if needed:
                raise
            log.warning("Going on without titles. %s", error)
            return replace(self, fetch_texts=None)
        return replace(self, titles=full.titles, descriptions=full.descriptions, fetch_texts=None)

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
