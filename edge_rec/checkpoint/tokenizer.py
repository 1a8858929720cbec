"""A Hugging Face tokenizer, as `prompts` wants one."""

from functools import cached_property

from transformers import PreTrainedTokenizerBase


class CheckpointTokenizer:
    def __init__(self, inner: PreTrainedTokenizerBase) -> None:
        self.inner = inner

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return self.inner.get_vocab()

    @cached_property
    def bos(self) -> list[int]:
        first = self.inner("a")["input_ids"][:1]
        return list(first) if first == [self.inner.bos_token_id] else []

    def encode(self, texts: list[str], *, control: bool) -> list[list[int]]:
        encoded = self.inner(
            texts, add_special_tokens=False, split_special_tokens=not control, verbose=False
        )
        return list(encoded["input_ids"])

    def token_id(self, token: str) -> int | None:
        return self.vocabulary.get(token)
