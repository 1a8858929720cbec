"""The prompt that `eval` gives a model for one case, for `edge-rec prompt` to show."""

from edge_rec.core.errors import UserError
from edge_rec.data.dataset import Case, Dataset
from edge_rec.evaluation.cases import cases_for
from edge_rec.evaluation.models import resolved_file
from edge_rec.evaluation.options import EvalProtocol
from edge_rec.evaluation.protocols.models import own_prompts_of
from edge_rec.evaluation.protocols.prompts import reranking_for, with_example_read
from edge_rec.lists.reranking import request_tokens
from edge_rec.prompts.options import PromptOptions
from edge_rec.prompts.prompter import Prompt, Prompter
from edge_rec.runtime.files.gguf_file import GgufFile
from edge_rec.runtime.files.tokenizer import FileTokenizer
from edge_rec.runtime.search.free_text import list_prompter


def prompt_of_case(
    file: GgufFile, dataset: Dataset, case: Case, protocol: EvalProtocol, asked: PromptOptions
) -> tuple[Prompter, Prompt]:
    protocol, asked = with_example_read(protocol, asked)
    bundle, protocol, serving = resolved_file(file, dataset, protocol, asked)
    prompter = bundle.prompter
    if protocol.reranks:
        if not (listed := [c for c in cases_for(dataset, protocol) if c.id == case.id]):
            raise UserError(f"{protocol.candidates} has no candidates for that user.")
        request = reranking_for(protocol, dataset).request(case.history, listed[0].candidates)
        with FileTokenizer(file) as tokenizer:
            return prompter, Prompt(request_tokens(request, tokenizer), [], 0)
    if own := own_prompts_of(file, bundle, dataset, protocol, asked):
        return prompter, Prompt(own.tokens(case.messages), [], 0)
    if protocol.writes_lists:
        prompter = list_prompter(file, bundle, serving)
    if not (history := prompter.catalog.known_numbers(case.history)):
        raise UserError(f"{file.path} knows no item of that user's history, so there is no prompt.")
    return prompter, prompter.prompt(history)
