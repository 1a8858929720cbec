"""Sets up the rankers of other projects' protocols, and the cases' own prompts, for a file."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from edge_rec.core.errors import UserError
from edge_rec.data.dataset import Dataset
from edge_rec.evaluation.options import EvalProtocol
from edge_rec.evaluation.protocols.prompts import longest_request, reranking_for
from edge_rec.evaluation.protocols.rankers import OpenCodeRanker, Reranker
from edge_rec.evaluation.rankers import Ranker
from edge_rec.prompts.options import PromptOptions
from edge_rec.prompts.own_prompts import OwnPrompts
from edge_rec.prompts.prompter import Prompter
from edge_rec.runtime.files.bundle import Bundle
from edge_rec.runtime.files.gguf_file import GgufFile, token_texts
from edge_rec.runtime.files.tokenizer import FileTokenizer
from edge_rec.runtime.options import ServingOptions
from edge_rec.runtime.search.free_text import check_writes_lists


def own_prompts_of(
    file: GgufFile, bundle: Bundle, dataset: Dataset, protocol: EvalProtocol, asked: PromptOptions
) -> OwnPrompts | None:
    """Return the cases' own prompts, if they have any.

    A model that edge-rec trained keeps its template, and so does one that is given a template.
    """
    prompter, cases = bundle.prompter, dataset.prompted_cases if protocol.split == "test" else []
    has_template = "training" in bundle.provenance or "template" in asked.given
    if not cases or has_template or prompter.spec.item_format != "semantic":
        return None
    _refuse_trimmed(file, bundle)
    with FileTokenizer(file) as tokenizer:
        if not tokenizer.chat:  # It was converted with a template in their place.
            return None
        own = OwnPrompts.of((case.messages for case in cases), tokenizer)
    if own.longest + prompter.longest_path > prompter.context:
        raise UserError(
            f"A case's own prompt has {own.longest} tokens, which leaves no room for an answer in "
            f"the context of {file.path}, {prompter.context}."
        )
    return own


def open_code_ranker(
    file: GgufFile,
    prompter: Prompter,
    own: OwnPrompts | None,
    protocol: EvalProtocol,
    serving: ServingOptions,
) -> Callable[[Path], Ranker]:
    paths, length = prompter.catalog.paths, prompter.longest_path
    if prompter.spec.item_format == "title" or paths.lengths.min() < length:
        raise UserError(
            f"--protocol {protocol.protocol} is for a model that answers with codes of one length, "
            f"and {file.path} does not."
        )
    if protocol.preset.decoding == "levels":
        levels = [np.unique(column) for column in paths.tokens.reshape(-1, length).T]
    else:
        vocabulary = np.arange(file.tensors["token_embd.weight"].shape[0])
        levels = [vocabulary] * (length - len(prompter.pieces.terminator))
    texts = token_texts(file)
    named = {token: texts[token] for token in np.unique(paths.tokens).tolist() if texts}
    named |= dict.fromkeys(prompter.pieces.terminator, "")
    return partial(OpenCodeRanker, prompter, own, levels, named, serving)


def reranker(
    file: GgufFile,
    bundle: Bundle,
    dataset: Dataset,
    protocol: EvalProtocol,
    serving: ServingOptions,
) -> Callable[[Path], Ranker]:
    context, tokens = bundle.prompter.context, protocol.list_tokens
    if bundle.prompter.spec.item_format != "title":
        raise UserError(
            f"--protocol {protocol.protocol} asks for titles, and {file.path} writes codes. To "
            "rank the same candidates by their scores, add --search beam."
        )
    check_writes_lists(file.path, bundle.prompter.spec, bundle.provenance, held=False)
    _refuse_trimmed(file, bundle)
    reranking = reranking_for(protocol, dataset)
    with FileTokenizer(file) as tokenizer:
        room = min(longest_request(reranking, tokenizer), context - min(tokens, context // 4))
    return partial(Reranker, reranking, room, tokens, min(room + tokens, context), serving)


def _refuse_trimmed(file: GgufFile, bundle: Bundle) -> None:
    if bundle.provenance.get("trimmed_from"):
        raise UserError(f"{file.path} has a trimmed vocabulary, which cannot read these prompts.")
