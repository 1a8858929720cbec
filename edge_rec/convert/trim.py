"""`--trim-vocab`: only the tokens that the catalogue and the template use.

Scores are then normalised over fewer tokens, so the result is a variant of its own.
"""

from dataclasses import asdict, replace

import numpy as np
from gguf import GGUFWriter

from edge_rec.convert.contents import Contents, LazyTensor
from edge_rec.core.errors import UserError
from edge_rec.prompts.catalog import Ints, TokenLists
from edge_rec.prompts.prompter import Pieces, Prompter

_TABLES = ("token_embd.weight", "output.weight")
_BY_TOKEN = ("tokens", "scores", "token_type")


def trimmed(contents: Contents) -> Contents:
    vocabulary = next(t.shape[0] for t in contents.tensors if t.name == _TABLES[0])
    for tensor in contents.tensors:
        if vocabulary in tensor.shape and not tensor.name.startswith(("blk.", *_TABLES, "output_")):
            raise UserError(f"--trim-vocab does not know how to trim {tensor.name}.")
    settings = GGUFWriter(None, contents.architecture)
    contents.write_settings(settings)
    keys = settings.kv_data[0]
    special = {key: field.value for key, field in keys.items() if key.endswith("_token_id")}
    kept = np.union1d(_used(contents.bundle.prompter), np.array([*special.values()], np.int64))
    kept = kept[kept < vocabulary]

    def write_settings(writer: GGUFWriter) -> None:
        """All merges stay: they join texts, so a byte-level BPE cuts the titles as before."""
        for key, field in keys.items():
            value = field.value
            if key in special:
                value = int(kept.searchsorted(value))
            elif key.removeprefix("tokenizer.ggml.") in _BY_TOKEN:
                value = [value[token] for token in kept]
            elif key.endswith(".vocab_size"):
                value = len(kept)
            if key != "general.architecture":
                writer.add_key_value(key, value, field.type, field.sub_type)

    def rows_of(table: LazyTensor) -> LazyTensor:
        return replace(table, shape=(len(kept), table.shape[1]), load=lambda: table.load()[kept])

    tensors = [rows_of(t) if t.name in _TABLES else t for t in contents.tensors]
    bundle = replace(
        contents.bundle,
        prompter=_renumbered(contents.bundle.prompter, kept),
        provenance={"trimmed_from": vocabulary, **contents.bundle.provenance},
    )
    return Contents(contents.architecture, write_settings, tensors, bundle)


def _used(prompter: Prompter) -> Ints:
    lists = (prompter.catalog.paths, prompter.mentions, prompter.first_mentions)
    fixed = [np.array(piece, np.int64) for piece in asdict(prompter.pieces).values()]
    return np.concatenate([*fixed, *(held.tokens for held in lists if held)])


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
