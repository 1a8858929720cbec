"""Answer JSON requests with a loaded recommender, for `--stdin` and `serve`."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import IO, Any

from edge_rec.core.errors import ModelError, UserError, did_you_mean
from edge_rec.core.reading import parse_json
from edge_rec.runtime.recommender import CachedNames, Recommender

LONGEST_REQUEST = 16 * 2**20
MOST_NAMES = 100_000
"""A request may hold this many ids and titles, or twice the catalogue's if that is more."""
_JSON_VALUE = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[\[{]|[^\s,:"\[\]{}]+', re.DOTALL)
_KEYS = ("id", "history", "k", "exclude_seen", "allowed", "excluded")
_MOST_SUGGESTED_FOR = 5
"""Each search for suggestions reads the whole catalogue, and a stock list may have many misses."""
_LONGEST_NAME = 300

Answer = dict[str, Any]


class RequestHandler:
    """Answers requests. Their keys replace these defaults, but cannot undo `excluded`."""

    def __init__(
        self,
        recommender: Recommender,
        *,
        k: int,
        exclude_seen: bool | None,
        allowed: list[str] | None,
        excluded: list[str],
        largest_k: int | None = None,
    ) -> None:
        self._recommender, self._largest_k = recommender, largest_k
        self._most_names = max(MOST_NAMES, 2 * len(recommender._catalog.ids))
        self._defaults: dict[str, Any] = {
            "k": k,
            "exclude_seen": exclude_seen,
            "allowed": None if allowed is None else CachedNames(allowed),
            "excluded": CachedNames(excluded),
        }
        self._suggest = lru_cache(1024)(recommender.suggest)
        self.fault: str | None = None
        """The model's error, until it has ranked again."""

    def describe_model(self) -> dict[str, str]:
        return self._recommender._pinned.describe()

    def reply(self, raw: bytes | None, what: str) -> Answer:
        """Return the answer to a request, or its `error`. `raw` is None if it was too long."""
        reply: Answer = {}
        try:
            request = _parse(raw, what, self._most_names)
            if "id" in request:
                if type(request["id"]) not in (str, int):
                    raise UserError("id must be a string or a whole number.")
                reply["id"] = request.pop("id")
            reply |= self.answer(request)
            if not reply["fallback"]:
                self.fault = None
            return reply
        except UserError as error:
            if isinstance(error, ModelError):
                self.fault = str(error)
            return reply | {"error": str(error)}

    def answer(self, request: dict[str, Any]) -> Answer:
        found = self._recommender.recommend(**self._merged(request))
        unknown = [
            {"name": name, "suggestions": self._suggest(name) if n < _MOST_SUGGESTED_FOR else []}
            for n, name in enumerate(name[:_LONGEST_NAME] for name in found.unknown)
        ]
        items, synthetic = [vars(item) for item in found.items], self._recommender.synthetic
        return vars(found) | {"items": items, "unknown": unknown, "synthetic": synthetic}

    def _merged(self, request: dict[str, Any]) -> dict[str, Any]:
        for key in (key[:_LONGEST_NAME] for key in request if key not in _KEYS):
            raise UserError(f"Unknown key {key!r}.{did_you_mean(key, _KEYS)}")
        given = {key: value for key, value in request.items() if value is not None}
        merged = self._defaults | given
        if "history" not in merged:
            raise UserError('The request has no "history".')
        if not isinstance(merged["exclude_seen"], bool | None):
            raise UserError("exclude_seen must be true or false.")
        if self._largest_k and isinstance(merged["k"], int) and merged["k"] > self._largest_k:
            raise UserError(f"k is at most {self._largest_k:,} on this server.")
        if isinstance(request.get("excluded"), list):
            merged["excluded"] = replace(self._defaults["excluded"], more=request["excluded"])
        return merged


def read_item_list(recommender: Recommender, path: Path) -> list[str]:
    """Read an --allow or --exclude file as ids, followed by the lines that name no item."""
    items, unknown = recommender._lookup.read_list(path)
    return items + unknown


def replies(handler: RequestHandler, stream: IO[bytes]) -> Iterator[Answer]:
    """Yield an answer for each line of `stream` that is not empty."""
    for number, line in enumerate(_lines(stream), 1):
        if line is None or line.strip():
            reply = handler.reply(line, "The line")
            yield reply | {"line": number} if "error" in reply else reply


def _lines(stream: IO[bytes]) -> Iterator[bytes | None]:
    """Yield each line, or None for one that is too long, which is never held in memory."""
    while line := stream.readline(LONGEST_REQUEST):
        whole = len(line) < LONGEST_REQUEST or line.endswith(b"\n")
        while len(line) == LONGEST_REQUEST and not line.endswith(b"\n"):
            line = stream.readline(LONGEST_REQUEST)
        yield line if whole else None


def _parse(raw: bytes | None, what: str, most_names: int) -> dict[str, Any]:
    if raw is None:
        raise UserError(f"{what} is longer than {LONGEST_REQUEST // 2**20} MiB.")
    # Values are counted before they are parsed, since parsed ones take many times the memory.
    most_values = most_names + 2 * len(_KEYS) + 1
    if len(raw) > most_values and next(islice(_JSON_VALUE.finditer(raw), most_values, None), None):
        raise UserError(f"{what} holds more than the limit of {most_names:,} ids and titles.")
    try:
        request = parse_json(raw.decode("utf-8-sig"), what)
    except UnicodeDecodeError as error:
        raise UserError(f"{what} is not UTF-8.") from error
    if not isinstance(request, dict | list):
        raise UserError('Expected an object such as {"history": ["3", "5"]}, or just that list.')
    return request if isinstance(request, dict) else {"history": request}
