"""`--trim-vocab` and `--drop-tokenizer`: only what the catalogue and the template use.

Trimmed, scores are normalised over fewer tokens, so the result is a variant of its own.
"""

from collections.abc import Mapping
from dataclasses import asdict, replace
from itertools import combinations
from typing import Any, AnyStr

import numpy as np
from gguf import GGUFValue, GGUFValueType

from edge_rec.conversion.quantize.mixes import TABLES
from edge_rec.conversion.write.contents import Contents, LazyTensor
from edge_rec.core.errors import UserError
from edge_rec.prompts.catalog import Ints, TokenLists
from edge_rec.prompts.prompter import Pieces, Prompter

_BY_TOKEN = ("tokens", "scores", "token_type")


def untrimmable_tensor(shapes: Mapping[str, tuple[int, ...]]) -> str | None:
    """Return the name of a tensor that seems to have a row for each token, and is no table."""
    others = (name for name in shapes if not name.startswith(("blk.", *TABLES, "output_")))
    return next((name for name in others if shapes[TABLES[0]][0] in shapes[name]), None)


def trimmed(contents: Contents) -> Contents:
    shapes = {tensor.name: tensor.shape for tensor in contents.tensors}
    if unknown := untrimmable_tensor(shapes):
        raise UserError(f"--trim-vocab does not know how to trim {unknown}.")
    vocabulary = shapes[TABLES[0]][0]
    keys = contents.settings
    special = {key: field.value for key, field in keys.items() if key.endswith("_token_id")}
    kept = np.union1d(contents.bundle.prompter.used_tokens, np.array([*special.values()], np.int64))
    kept = kept[kept < vocabulary]

    def trimmed_value(key: str, value: Any) -> Any:
        if key in special:
            return int(kept.searchsorted(value))
        if key.removeprefix("tokenizer.ggml.") in _BY_TOKEN:
            return [value[token] for token in kept]
        if key == "tokenizer.ggml.merges":
            tokens = keys["tokenizer.ggml.tokens"].value
            return _merges_towards([tokens[token] for token in kept], value)
        return len(kept) if key.endswith(".vocab_size") else value

    def rows_of(table: LazyTensor) -> LazyTensor:
        return replace(table, shape=(len(kept), table.shape[1]), load=lambda: table.load()[kept])

    tensors = [rows_of(t) if t.name in TABLES else t for t in contents.tensors]
    bundle = replace(
        contents.bundle,
        prompter=_renumbered(contents.bundle.prompter, kept),
        provenance={"trimmed_from": vocabulary, **contents.bundle.provenance},
    )
    settings = {key: replace(f, value=trimmed_value(key, f.value)) for key, f in keys.items()}
    return Contents(contents.architecture, settings, tensors, bundle)


def without_tokenizer(contents: Contents) -> Contents:
    """Drop the tokenizer, which serving does not need. llama.cpp still loads the file."""
    rows = next(tensor.shape[0] for tensor in contents.tensors if tensor.name == TABLES[0])
    settings = {
        key: field
        for key, field in contents.settings.items()
        if not key.startswith("tokenizer.") and not key.endswith(".vocab_size")
    }
    settings["tokenizer.ggml.model"] = GGUFValue("none", GGUFValueType.STRING)
    settings[f"{contents.architecture}.vocab_size"] = GGUFValue(rows, GGUFValueType.UINT32)
    return replace(contents, settings=settings)


def _merges_towards(tokens: list[AnyStr], merges: list[AnyStr]) -> list[AnyStr]:
    """Return the merges that make a part of some token, so a BPE cuts the titles as before.

    The first stays in any case, since llama.cpp refuses a BPE without merges.
    """
    parts = {t[start:end] for t in tokens for start, end in combinations(range(len(t) + 1), 2)}
    space: Any = " " if isinstance(merges[0], str) else b" "
    return merges[:1] + [pair for pair in merges[1:] if pair.replace(space, space[:0]) in parts]


def _renumbered(prompter: Prompter, kept: Ints) -> Prompter:
    def lists(held: TokenLists) -> TokenLists:
        return TokenLists(kept.searchsorted(held.tokens), held.starts)

    pieces = {name: kept.searchsorted(t).tolist() for name, t in asdict(prompter.pieces).items()}
    return replace(
        prompter,
        pieces=Pieces(**pieces),
        catalog=replace(prompter.catalog, paths=lists(prompter.catalog.paths)),
        mentions=prompter.mentions and lists(prompter.mentions),
        first_mentions=prompter.first_mentions and lists(prompter.first_mentions),
    )
