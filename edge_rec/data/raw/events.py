"""Drops the rows whose kind of event shows no interest in the item, such as remove_from_cart."""

import re
from functools import lru_cache

from edge_rec.core.errors import UserError
from edge_rec.data.raw.columns import normalize_name
from edge_rec.data.raw.ids import listed_ids, plain_id

_OBJECT = (
    r"(item|product|order|purchase|payment|track|song|video|cart|basket|bag|fav(ou?rite)?s?|"
    r"(wish|watch|play)?list|from|full|fully|request(ed)?|by(customer|user|buyer|seller)|wc)*"
)
_NEGATIVE = re.compile(
    rf"{_OBJECT}(remov(ed?|al)|deleted?|return(ed)?|refund(ed)?|cancel(l?ed|l?ation)?|creditnote|"
    r"void(ed)?|failed|declined|dislike|thumbs?down|downvote|skip(ped)?|hide|dismiss|impression|"
    r"chargeback|notinterested|un(like|fav(ou?rite)?|follow|subscribe|save|bookmark|wishlist)|"
    rf"(rm|del|un)cart)d?{_OBJECT}(from\w+)?"
)


def is_negative(kind: str) -> bool:
    return bool(_NEGATIVE.fullmatch(normalize_name(kind[:50])))


class EventFilter:
    def __init__(self, named: str | int | None) -> None:
        self._wanted, self._seen = {kind.casefold() for kind in listed_ids(named)}, set[str]()
        self.why_dropped, self.dropped = lru_cache(4096)(self._why_dropped), 0

    def _why_dropped(self, *cells: str) -> str | None:
        kinds = [kind.casefold() for cell in cells if (kind := plain_id(cell))]
        self._seen.update(kinds)
        if self._wanted and self._wanted.isdisjoint(kinds):
            return "a kind of event that --events does not name"
        kind = next((k for k in kinds if is_negative(k) and k not in self._wanted), None)
        return kind and f"the event {kind!r} (--events chooses the kinds)"

    def check(self, source: object, kept: int) -> None:
        """Refuse unknown kinds, or to drop most rows unasked: a returned loan is no refund."""
        kinds = ", ".join(map(repr, sorted(self._seen)[:20])) or "none"
        remedy = f"Its kinds of event are: {kinds}. Pass --events, or --event-column"
        if unknown := self._wanted - self._seen:
            raise UserError(f"{source} has no event {min(unknown)!r}. {remedy}.")
        if not self._wanted and self.dropped > kept:
            raise UserError(f"Most rows of {source} look like removals or returns. {remedy} none.")
