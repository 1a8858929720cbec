"""The parts of a prompt that a user asks for, and the defaults for the rest."""

from collections.abc import Collection
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Annotated, Any, Self, get_args, get_origin

from pydantic import create_model, model_validator

from edge_rec.core.errors import UserError
from edge_rec.core.flag import Flag, flag_name
from edge_rec.core.reading import user_path
from edge_rec.core.settings import Options
from edge_rec.data.code_text import codes_in
from edge_rec.data.dataset import Dataset
from edge_rec.prompts.chat import ChatFormat
from edge_rec.prompts.encoding import Tokenizer
from edge_rec.prompts.example import template_around_codes, template_of_codes
from edge_rec.prompts.items import code_tokens
from edge_rec.prompts.own_prompts import prompt_text
from edge_rec.prompts.spec import BOUGHT, PANEL, SLOT, ItemFormat, PromptSpec

_NEXT_TITLE = f"{BOUGHT}\nTitle of the next item they bought:\n"
_QUESTION = f"{BOUGHT}\nWhich item will they buy next? Answer with its title only."
_TOKENS_WITH_DESCRIPTION = 64


def _optional(annotated: Any) -> Any:
    kind, *metadata = get_args(annotated)
    return Annotated[kind | None, *metadata], None


if TYPE_CHECKING:
    _SpecFields = Options
else:
    _FLAGS = {
        f.name: _optional(f.type) for f in fields(PromptSpec) if get_origin(f.type) is Annotated
    }
    _SpecFields = create_model("_SpecFields", __base__=Options, **_FLAGS)


class PromptOptions(_SpecFields):
    """The fields of `PromptSpec`, each None unless it was asked for."""

    prompt_example: Annotated[
        str | None,
        Flag("One whole prompt, from which to derive the template.", "FILE", PANEL),
    ] = None

    @model_validator(mode="after")
    def _has_one_template(self) -> Self:
        has_own = self.model_dump(include={"template", "separator"}, exclude_none=True)
        if self.prompt_example and has_own:
            raise UserError(
                "--prompt-example gives the template and the separator. Leave them out."
            )
        return self

    @property
    def given(self) -> dict[str, Any]:
        """Return the fields of the spec that were asked for, or that the example gives."""
        given = self.model_dump(exclude_none=True)
        if example := given.pop("prompt_example", None):
            given |= template_of_codes(user_path(example))._asdict()
        return given

    @property
    def asked_format(self) -> ItemFormat | None:
        """Return the one that is named, or that another option needs."""
        given = self.given
        of_texts = any(map(given.get, ("descriptions", "item_tokens", "title_tokens")))
        needs_titles = of_texts and not given.get("titles")
        return given.get("item_format", "title" if needs_titles else None)

    def completed(self, fallback: ItemFormat, chat: ChatFormat | None = None) -> PromptSpec:
        """Return a new spec: these options over their item format's defaults."""
        given, item_format = self.given, self.asked_format or fallback
        if given.get("titles") and not self.asked_format and fallback == "title":
            item_format = "atomic"
        spec = PromptSpec(item_format, SLOT, "", "\n" if item_format == "title" else "")
        if item_format == "title":
            spec = replace(spec, template=BOUGHT, separator="\n")
            if given.get("descriptions"):
                spec = replace(spec, template=_NEXT_TITLE, item_tokens=_TOKENS_WITH_DESCRIPTION)
            if chat and "template" not in given:
                spec = replace(spec, template=chat.wrap(_QUESTION), terminator=chat.end_of_turn)
        elif given.get("titles") or given.get("descriptions"):
            budget = _TOKENS_WITH_DESCRIPTION if given.get("descriptions") else None
            spec = replace(spec, template=BOUGHT, separator="\n", titles=True, item_tokens=budget)
        return replace(spec, **given)

    def for_pretrained(self, dataset: Dataset, tokenizer: Tokenizer) -> PromptSpec:
        """Return the spec for a model from elsewhere, which states none."""
        spec = self.completed(default_item_format(dataset, tokenizer.vocabulary), tokenizer.chat)
        cases = dataset.prompted_cases
        if not cases or spec.item_format != "semantic" or "template" in self.given:
            return spec
        text = prompt_text(max(cases, key=lambda c: len(c.history)).messages, tokenizer.chat)
        (template, separator), history = template_around_codes(text), len(codes_in(text))
        own = replace(spec, template=template, separator=separator, history=history)
        return replace(own, **self.given)

    def check(self, stored: PromptSpec, model: object) -> None:
        """Refuse options that contradict the spec that a model was built with."""
        for key, asked in self.given.items():
            if asked != getattr(stored, key):
                raise UserError(
                    f"{model} was built with {flag_name(key)} {getattr(stored, key)!r}, not "
                    f"{asked!r}. Leave the flag out, or build another model."
                )


def default_item_format(dataset: Dataset, vocabulary: Collection[str] | None) -> ItemFormat:
    """Return the format where nothing names one. `vocabulary` is a pretrained model's.

    A new model gets one token an item, which ranks best. A pretrained one keeps the item tokens or
    semantic codes that it can write, and otherwise gets titles, which it can read. With
    --index, either gets those codes.
    """
    if dataset.index_given:
        return "semantic"
    if vocabulary is None:
        return "atomic"
    if any(token in vocabulary for token in code_tokens(dataset, "atomic")):
        return "atomic"
    codes = (token for code in dataset.codes.values() for token in code)
    return "semantic" if any(token in vocabulary for token in codes) else "title"
