"""Requests to a loaded recommender, and their answers, as JSON."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import IO, Any

from edge_rec.core.errors import UserError, did_you_mean
from edge_rec.core.reading import parse_json
from edge_rec.runtime.recommender import Recommender

_KEYS = ("id", "history", "k", "exclude_seen", "allowed", "excluded")
_LONGEST_LINE = 16 * 2**20
_MOST_SUGGESTED_FOR = 5
"""Each search for suggestions reads the whole catalogue, and a stock list may have many misses."""


def answer(recommender: Recommender, request: dict[str, Any]) -> dict[str, Any]:
    found = recommender.recommend(**request)
    unknown = [
        {"name": name, "suggestions": recommender.suggest(name) if n < _MOST_SUGGESTED_FOR else []}
        for n, name in enumerate(found.unknown)
    ]
    return asdict(found) | {"unknown": unknown, "synthetic": recommender.synthetic}


def serve(recommender: Recommender, defaults: dict[str, Any], stream: IO[bytes]) -> None:
    """Answer each line of `stream` with a line on stdout, until the stream ends."""
    for number, line in enumerate(_lines(stream), 1):
        if line is not None and not line.strip():
            continue
        reply: dict[str, Any] = {}
        try:
            request = _parse(line)
            if "id" in request:
                if type(request["id"]) not in (str, int):
                    raise UserError("id must be a string or a whole number.")
                reply["id"] = request.pop("id")
            reply |= answer(recommender, _merged(request, defaults))
        except UserError as error:
            reply |= {"error": str(error), "line": number}
        print(json.dumps(reply), flush=True)


def _lines(stream: IO[bytes]) -> Iterator[bytes | None]:
    """None stands for a line that is too long, which is passed over without being held."""
    while line := stream.readline(_LONGEST_LINE):
        whole = len(line) < _LONGEST_LINE or line.endswith(b"\n")
        while len(line) == _LONGEST_LINE and not line.endswith(b"\n"):
            line = stream.readline(_LONGEST_LINE)
        yield line if whole else None


def _parse(line: bytes | None) -> dict[str, Any]:
    if line is None:
        raise UserError(f"The line is longer than {_LONGEST_LINE // 2**20} MiB.")
    try:
        request = parse_json(line.decode("utf-8-sig"), "The line")
    except UnicodeDecodeError as error:
        raise UserError("The line is not UTF-8.") from error
    if not isinstance(request, dict | list):
        raise UserError('Expected an object such as {"history": ["3", "5"]}, or just that list.')
    return request if isinstance(request, dict) else {"history": request}


def _merged(request: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """A request's keys replace the flags', but it cannot bring back what --exclude bars."""
    if strangers := [key for key in request if key not in _KEYS]:
        raise UserError(f"Unknown key {strangers[0]!r}.{did_you_mean(strangers[0], _KEYS)}")
    merged = defaults | {key: value for key, value in request.items() if value is not None}
    if "history" not in merged:
        raise UserError('The request has no "history".')
    if not isinstance(merged["exclude_seen"], bool):
        raise UserError("exclude_seen must be true or false.")
    if isinstance(request.get("excluded"), list):
        merged["excluded"] = defaults["excluded"] + request["excluded"]
    return merged
