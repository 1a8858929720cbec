"""A checkpoint's tokenizer as llama.cpp reads one."""

import json
import re
from typing import Any

from gguf import GGUFWriter, TokenType

from edge_rec.checkpoint.checkpoint import Checkpoint
from edge_rec.core.errors import UserError

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# How a byte-level BPE cuts text into words, by llama.cpp's name for it.
PRE_TOKENIZERS = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (_WORDS % r"\p{N}{1,3}", "bytes"): "llama-bpe",
    (_WORDS % r"\p{N}", "bytes"): "qwen2",
    ("matches of " + _WORDS % r"\p{N}{1,3}", "bytes"): "dbrx",
}
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


def write_vocabulary(writer: GGUFWriter, checkpoint: Checkpoint) -> None:
    tokenizer: Any = checkpoint.tokenizer.inner
    backend = getattr(tokenizer, "backend_tokenizer", None)
    described = json.loads(backend.to_str()) if backend else {}
    model = described.get("model", {})
    if model.get("type") != "BPE":
        raise UserError(
            f"The tokenizer of {checkpoint.name} is neither a byte-level BPE nor SentencePiece's "
            "BPE, so llama.cpp would tokenize differently."
        )
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    tokens, kinds = _token_table(checkpoint, described)
    if model.get("byte_fallback"):
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_token_scores(_scores(tokens, merges))
        writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith("▁"))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_pre_tokenizer(described["pre_tokenizer"], checkpoint.name))
        writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_add_bos_token(bool(checkpoint.tokenizer.bos))
    for add, token in (
        (writer.add_bos_token_id, tokenizer.bos_token_id),
        (writer.add_eos_token_id, tokenizer.eos_token_id),
        (writer.add_unk_token_id, tokenizer.unk_token_id),
    ):
        if token is not None and token < len(tokens):
            add(token)
    if isinstance(tokenizer.chat_template, str):
        writer.add_chat_template(tokenizer.chat_template)


def _token_table(checkpoint: Checkpoint, described: dict[str, Any]) -> tuple[list[str], list[int]]:
    """Return a token for every embedding row. Rows beyond the tokenizer's get unused ones."""
    rows = checkpoint.config.vocab_size
    tokens = [f"[PAD{number}]" for number in range(rows)]
    kinds = [TokenType.UNUSED] * rows
    added = {token["id"]: token["special"] for token in described["added_tokens"]}
    for token, number in checkpoint.tokenizer.vocabulary.items():
        if number >= rows:
            continue
        tokens[number], kinds[number] = token, TokenType.NORMAL
        if number in added:
            kinds[number] = TokenType.CONTROL if added[number] else TokenType.USER_DEFINED
            if not token.strip("▁"):  # Gemma's runs of spaces, which llama.cpp matches as written.
                tokens[number] = " " * len(token)
        elif described["model"].get("byte_fallback") and _BYTE.fullmatch(token):
            kinds[number] = TokenType.BYTE
    return tokens, [int(kind) for kind in kinds]


def _scores(tokens: list[str], merges: list[list[str]]) -> list[float]:
    """SentencePiece joins the pair that makes the best-scored token: the earliest merge."""
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    return [-float(ranks.get(token, len(merges))) for token in tokens]


def _pre_tokenizer(described: dict[str, Any] | None, source: str) -> str:
    steps = described.get("pretokenizers", [described]) if described else []
    if known := PRE_TOKENIZERS.get(tuple(map(_step, steps))):
        return known
    raise UserError(
        f"The tokenizer of {source} has an unknown pre-tokenizer, so llama.cpp would cut text "
        f"differently. Known are {', '.join(PRE_TOKENIZERS.values())} and SentencePiece's."
    )


def _step(step: dict[str, Any]) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": cuts}:
            return "words" if cuts else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "behavior": "Isolated", "invert": False, "pattern": {"Regex": rule}}:
            return str(rule)
        case {"type": "Split", "behavior": "Removed", "invert": True, "pattern": {"Regex": rule}}:
            return f"matches of {rule}"
    return "unknown"
