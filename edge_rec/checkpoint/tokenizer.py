"""A Hugging Face tokenizer, as `prompts` wants one."""

from functools import cached_property

from transformers import AddedToken, PreTrainedTokenizerBase

from edge_rec.prompts.chat import ChatFormat


class CheckpointTokenizer:
    def __init__(self, inner: PreTrainedTokenizerBase) -> None:
        self.inner = inner
        self.spaces_first_code = False
        """Whether training put a space before an added token that starts a text."""

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return self.inner.get_vocab()

    @cached_property
    def bos(self) -> list[int]:
        first = self.inner("a")["input_ids"][:1]
        return list(first) if first == [self.inner.bos_token_id] else []

    @property
    def eos(self) -> str:
        return self.inner.eos_token or ""

    def encode(self, texts: list[str], *, control: bool) -> list[list[int]]:
        encoded = self.inner(
            texts, add_special_tokens=False, split_special_tokens=not control, verbose=False
        )
        return list(encoded["input_ids"])

    @property
    def chat(self) -> ChatFormat | None:
        if not isinstance(source := self.inner.chat_template, str):
            return None
        return ChatFormat(source, self.inner.bos_token or "", self.eos)

    def add_tokens(self, tokens: list[str]) -> int:
        """Add those that are new. Returns how many embedding rows the vocabulary then needs."""
        known = self.vocabulary
        new = [token for token in tokens if token not in known]
        self.inner.add_tokens([AddedToken(token, normalized=False) for token in new])
        del self.vocabulary
        return max(self.vocabulary.values()) + 1
