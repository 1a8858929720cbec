"""From a spec, a dataset and a tokenizer to the pieces that prompts are joined from."""

import logging
from typing import Protocol

from edge_rec.core.errors import UserError
from edge_rec.data.dataset import Dataset
from edge_rec.prompts.catalog import Catalog, TokenLists
from edge_rec.prompts.items import item_texts
from edge_rec.prompts.prompter import Pieces, Prompter
from edge_rec.prompts.spec import ItemFormat, PromptSpec

log = logging.getLogger(__name__)


class Tokenizer(Protocol):
    @property
    def bos(self) -> list[int]:
        """What the tokenizer puts before every text: its BOS token, or nothing."""

    def encode(self, texts: list[str], *, control: bool) -> list[list[int]]:
        """Token ids, with no BOS. Unless `control`, a control token's text is mere text."""

    def token_id(self, token: str) -> int | None:
        """The id of exactly this token, if the vocabulary has it."""


def natural_format(dataset: Dataset, tokenizer: Tokenizer) -> ItemFormat:
    """The format for a model that states none: codes if it knows them, or else titles."""
    tokens = {token for code in dataset.codes.values() for token in code}
    knows_codes = any(tokenizer.token_id(token) is not None for token in tokens)
    return "semantic" if knows_codes else "title"


def build_prompter(
    spec: PromptSpec, dataset: Dataset, tokenizer: Tokenizer, context: int
) -> Prompter:
    texts = item_texts(dataset, spec.item_format)
    if spec.item_format == "semantic":
        mentions = _code_ids([dataset.codes[item] for item in texts], tokenizer)
    else:
        if untitled := sum(not dataset.titles.get(item) for item in texts):
            log.warning("%d items have no title, and are written as 'Item ID'.", untitled)
        mentions = _continuing("\n", list(texts.values()), tokenizer, control=False)
    after_item = [spec.separator, spec.closing, spec.terminator]
    anchor = next(iter(texts.values())) if spec.item_format == "semantic" else "a"
    separator, closing, terminator = _continuing(anchor, after_item, tokenizer, control=True)
    pieces = Pieces(_whole(spec.opening, tokenizer), separator, closing, terminator)
    titles = [dataset.titles.get(item, "") for item in texts]
    paths = TokenLists.of([mention + terminator for mention in mentions])
    return Prompter(spec, pieces, Catalog(list(texts), titles, paths), context)


def _whole(text: str, tokenizer: Tokenizer) -> list[int]:
    """A text from its start, with one BOS even if the text spells its own."""
    [tokens] = tokenizer.encode([text], control=True)
    return tokens if tokens[:1] == tokenizer.bos else tokenizer.bos + tokens


def _continuing(
    anchor: str, texts: list[str], tokenizer: Tokenizer, *, control: bool
) -> list[list[int]]:
    """Each text as it is tokenized after `anchor`.

    Alone, SentencePiece would put a space before it, as it does at the start of any text.
    """
    [head] = tokenizer.encode([anchor], control=control)
    joined = tokenizer.encode([anchor + text for text in texts], control=control)
    return [
        tokens[len(head) :]
        if tokens[: len(head)] == head
        else tokenizer.encode([text], control=control)[0]
        for text, tokens in zip(texts, joined, strict=True)
    ]


def _code_ids(codes: list[tuple[str, ...]], tokenizer: Tokenizer) -> list[list[int]]:
    tokens = {token for code in codes for token in code}
    ids = {token: found for token in tokens if (found := tokenizer.token_id(token)) is not None}
    if missing := tokens.difference(ids):
        raise UserError(
            f"The model's tokenizer lacks {len(missing)} of the {len(tokens)} code tokens, such "
            f"as {min(missing)}. Pass the --index it was trained with, or --item-format title."
        )
    return [[ids[token] for token in code] for code in codes]


def share_joined_differently(prompter: Prompter, dataset: Dataset, tokenizer: Tokenizer) -> float:
    """How often joining pieces gives other ids than tokenizing a prompt's whole text."""
    texts = list(item_texts(dataset, prompter.spec.item_format).values())
    starts = range(0, len(texts), max(1, len(texts) // 50))
    prompts = [prompter.prompt([start, (start + 1) % len(texts)]) for start in starts]
    written = [prompter.spec.render([texts[item] for item in prompt.items]) for prompt in prompts]
    differing = sum(
        _whole(text, tokenizer) != prompt.tokens
        for text, prompt in zip(written, prompts, strict=True)
    )
    return differing / len(prompts)
