"""Gives a model the prompt that a protocol asks for, or refuses a model that has another."""

import logging
from dataclasses import replace
from pathlib import Path

from edge_rec.core.errors import UserError
from edge_rec.core.reading import user_path
from edge_rec.data.dataset import Dataset
from edge_rec.evaluation.options import EvalProtocol
from edge_rec.evaluation.protocols.presets import EOS
from edge_rec.lists.reranking import RERANK_REQUEST, Reranking, with_articles_first
from edge_rec.prompts.encoding import Tokenizer
from edge_rec.prompts.example import template_of_codes, template_of_lists
from edge_rec.prompts.items import answer_texts
from edge_rec.prompts.options import PromptOptions
from edge_rec.prompts.prompter import Prompter
from edge_rec.prompts.spec import SLOT, PromptSpec
from edge_rec.runtime.files.bundle import Bundle, has_bundle
from edge_rec.runtime.files.gguf_file import GgufFile
from edge_rec.runtime.files.tokenizer import FileTokenizer

log = logging.getLogger(__name__)

_AROUND_A_TITLE, _AROUND_A_REQUEST = 12, 256
"""Upper bounds on the tokens of a title's number and quotes, and on those of a chat template."""


def with_example_read(
    protocol: EvalProtocol, prompt: PromptOptions, folder: Path = Path()
) -> tuple[EvalProtocol, PromptOptions]:
    """Return both with the template of --prompt-example in its place, as the protocol reads it."""
    preset = protocol.preset
    if preset.history and prompt.keywords.get("history") not in (None, preset.history):
        raise UserError(
            f"--protocol {protocol.protocol} shows {preset.history} items. Leave out --history."
        )
    if not prompt.prompt_example:
        return protocol, prompt
    path, prompt = folder / user_path(prompt.prompt_example), prompt.replace(prompt_example=None)
    if not protocol.reranks:
        return protocol, prompt.replace(**template_of_codes(path, preset.prompt_end)._asdict())
    if protocol.list_template:
        raise UserError("--prompt-example and --list-template both give the prompt. Pass one.")
    return protocol.replace(list_template=template_of_lists(path)), prompt


def prompt_under(
    protocol: EvalProtocol, prompt: PromptOptions, dataset: Dataset, tokenizer: Tokenizer
) -> PromptOptions:
    """Return the prompt options for a model that has no prompt yet, over the protocol's."""
    preset, spec = protocol.preset, prompt.for_pretrained(dataset, tokenizer)
    defaults: dict[str, object] = {"history": preset.history} if preset.history else {}
    if preset.terminator and spec.item_format == "semantic":
        defaults["terminator"] = preset.terminator.replace(EOS, tokenizer.eos)
    prompt = PromptOptions.model_validate(defaults | prompt.given)
    _check_theirs(prompt.for_pretrained(dataset, tokenizer), protocol, "the model")
    return prompt


def prompt_for_file(
    file: GgufFile, protocol: EvalProtocol, prompt: PromptOptions, dataset: Dataset
) -> PromptOptions:
    if has_bundle(file) or not protocol.protocol:
        return prompt
    with FileTokenizer(file) as tokenizer:
        return prompt_under(protocol, prompt, dataset, tokenizer)


def prompter_under(protocol: EvalProtocol, bundle: Bundle, model: object) -> Prompter:
    """Return a file's prompter, with the protocol's length of history."""
    prompter, history = bundle.prompter, protocol.preset.history
    if "training" not in bundle.provenance:
        _check_theirs(prompter.spec, protocol, model)
    if history in (None, prompter.spec.history):
        return prompter
    return replace(prompter, spec=replace(prompter.spec, history=history))


def _check_theirs(spec: PromptSpec, protocol: EvalProtocol, model: object) -> None:
    """Refuse a model of codes from elsewhere that would not be asked as its project asks it."""
    if spec.item_format != "semantic" or protocol.preset.hit != "answer":
        return
    name, wanted = f"--protocol {protocol.protocol}", protocol.preset.terminator
    if spec.template == SLOT:
        raise UserError(
            f"{name} needs the prompt that {model} is evaluated with in that project. Save one "
            "example of it, history and all, and give that to `convert`, `eval` or `run` as "
            "--prompt-example FILE."
        )
    before = (wanted or "").removesuffix(EOS)
    if wanted and not (spec.terminator.startswith(before) and spec.terminator != before):
        raise UserError(
            f"{name} scores {wanted!r} after a code, and {model} has {spec.terminator!r}. Convert "
            f"it with that --terminator, and its end-of-sequence token in place of {EOS}."
        )
    ending = protocol.preset.prompt_end
    if ending is not None and spec.template != spec.template.rstrip("\n") + ending:
        log.warning(
            "That project's prompts end with %s line break, and that of %s ends %r. Check it.",
            *("one" if ending else "no", model, spec.template[-20:]),
        )


def reranking_for(protocol: EvalProtocol, dataset: Dataset) -> Reranking:
    if not protocol.list_template:
        log.warning(
            "The request is in edge-rec's words. For that project's, pass --prompt-example FILE."
        )
    preset, template = protocol.preset, protocol.list_template or RERANK_REQUEST
    titles = with_articles_first(answer_texts(dataset, "title"))
    is_limited = protocol.list_tokens != preset.options["list_tokens"]
    count = protocol.candidate_count or 0
    return Reranking(template, titles, preset.history or 0, count, is_limited)


def longest_request(reranking: Reranking, tokenizer: Tokenizer) -> int:
    """Return a bound on the tokens of a prompt with any history and any candidates."""
    titles = [*map(repr, reranking.titles.values())]
    *lengths, fixed = map(len, tokenizer.encode([*titles, reranking.template], control=False))
    shown = reranking.history + reranking.candidates
    return fixed + shown * (max(lengths) + _AROUND_A_TITLE) + _AROUND_A_REQUEST
