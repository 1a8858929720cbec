"""A GGUF file's tokenizer as a Hugging Face one, held to llama.cpp's own tokens."""

from typing import Any

from gguf import TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)
from transformers import PreTrainedTokenizerFast

from edge_rec.conversion.write.vocabulary import PRE_TOKENIZERS
from edge_rec.core.errors import UserError
from edge_rec.runtime.files.gguf_file import GgufFile, stored_keys
from edge_rec.runtime.files.tokenizer import FileTokenizer

_SAME_CUTS = {"smaug-bpe": "dbrx", "deepseek-r1-qwen": "qwen2", "refact": "smollm"}
"""llama.cpp cuts text for each of these pre-tokenizers exactly as for the other."""
_PROBES = ["A customer's 12345 Lamps (red),  Café\n\nnext: 4.5\"", " Halo 2\n", "東京 it'S"]


def read_tokenizer(file: GgufFile) -> PreTrainedTokenizerFast:
    with FileTokenizer(file) as stock:
        expected, bos = stock.encode(_PROBES, control=False), stock.bos
    prefix = "tokenizer.ggml."
    keys = stored_keys(file, lambda key: key.startswith(prefix))
    stored = {key.removeprefix(prefix): _decoded(field.value) for key, field in keys.items()}
    tokens, kinds = stored["tokens"], stored.get("token_type", [])
    ids = {token: number for number, token in enumerate(tokens)}
    is_spm = stored["model"] == "llama"
    tokenizer = _sentencepiece(ids, stored) if is_spm else _byte_level(ids, stored, file)
    special = {TokenType.CONTROL: True, TokenType.USER_DEFINED: False}
    added = ((tokens[n], special[kind]) for n, kind in enumerate(kinds) if kind in special)
    tokenizer.add_tokens([AddedToken(text, special=s, normalized=False) for text, s in added])
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            [tokens[bos[0]], "$A"], special_tokens=[(tokens[bos[0]], bos[0])]
        )
    if [tokenizer.encode(text, add_special_tokens=False).ids for text in _PROBES] != expected:
        raise _unknown(file)
    ends = {
        f"{end}_token": tokens[stored[f"{end}_token_id"]]
        for end in ("bos", "eos")
        if f"{end}_token_id" in stored
    }
    template = file.metadata.get("tokenizer.chat_template")
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **ends)


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_decoded, value)]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _unknown(file: GgufFile) -> UserError:
    return UserError(f"The tokenizer of {file.path} cannot be read back. Name its checkpoint.")


def _byte_level(ids: dict[str, int], stored: dict[str, Any], file: GgufFile) -> Tokenizer:
    pre = _SAME_CUTS.get(stored.get("pre", ""), stored.get("pre"))
    steps = next((steps for steps, name in PRE_TOKENIZERS.items() if name == pre), None)
    if not steps or "merges" not in stored:
        raise _unknown(file)
    merges = [tuple(pair.split(" ")) for pair in stored["merges"]]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=pre == "llama-bpe"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([_pre_tokenizer(step) for step in steps])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _pre_tokenizer(step: str) -> Any:
    if step in ("words", "bytes"):
        return pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=step == "words")
    if step == "digits":
        return pre_tokenizers.Digits(individual_digits=True)
    if step.startswith("matches of "):
        return pre_tokenizers.Split(Regex(step.removeprefix("matches of ")), "removed", invert=True)
    return pre_tokenizers.Split(Regex(step), "isolated")


def _sentencepiece(ids: dict[str, int], stored: dict[str, Any]) -> Tokenizer:
    """Any two pieces that spell a token merge, the best-scored token's first."""
    ranked = sorted(ids, key=lambda token: -stored["scores"][ids[token]])
    pairs = ((token[:cut], token[cut:]) for token in ranked for cut in range(1, len(token)))
    merges = [pair for pair in pairs if pair[0] in ids and pair[1] in ids]
    tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    start = [normalizers.Prepend("▁")] if stored.get("add_space_prefix", True) else []
    tokenizer.normalizer = normalizers.Sequence([*start, normalizers.Replace(" ", "▁")])
    return tokenizer
