"""How a GGUF file is prompted with a dataset, whoever made the file."""

from dataclasses import replace

from edge_rec.core.errors import UserError
from edge_rec.data.dataset import Dataset
from edge_rec.prompts.encoding import build_prompter, natural_spec
from edge_rec.prompts.items import check_catalog, fingerprint
from edge_rec.prompts.prompter import Prompter
from edge_rec.prompts.spec import BOUGHT, SpecRequest
from edge_rec.runtime.files.bundle import Bundle, has_bundle, read_bundle
from edge_rec.runtime.files.gguf_file import GgufFile
from edge_rec.runtime.files.tokenizer import FileTokenizer

FIRST_NUMBER = "1. "
_LIST_REQUEST = (
    f"{BOUGHT}\nRecommend the %d items that they are most likely to buy next, best first. "
    "Answer with a numbered list of titles and nothing else."
)


def bundle_for(file: GgufFile, dataset: Dataset, request: SpecRequest) -> Bundle:
    """The file's own, which `request` and `dataset` must match, or else one made from them."""
    if has_bundle(file):
        bundle = read_bundle(file)
        request.check(bundle.prompter.spec, file.path)
        check_catalog(dataset, bundle.prompter.spec, bundle.fingerprint, file.path)
        return bundle
    context = file.get(f"{file.get('general.architecture', str)}.context_length", int)
    with FileTokenizer(file) as tokenizer:
        spec = natural_spec(request, dataset, tokenizer)
        prompter = build_prompter(spec, dataset, tokenizer, context)
    return Bundle(prompter, fingerprint(dataset, spec), {"source": file.path.name})


def list_prompter(
    file: GgufFile, bundle: Bundle, dataset: Dataset, template: str | None, k: int, tokens: int
) -> Prompter:
    """A prompter that asks for a whole list of up to `tokens` tokens, a title on each line.

    A chat model is asked for a numbered list, and given its first number. Any other model
    just carries on with its history.
    """
    spec, context = bundle.prompter.spec, bundle.prompter.context
    if spec.item_format != "title":
        raise UserError(f"A list is written in titles, and {file.path} writes codes.")
    if bundle.provenance.get("trimmed_from"):
        raise UserError(f"{file.path} has a trimmed vocabulary, which cannot write free text.")
    if tokens >= context:
        raise UserError(f"--list-tokens {tokens} does not fit the model's context of {context}.")
    with FileTokenizer(file) as tokenizer:
        if template is None:
            chat = None if "training" in bundle.provenance else tokenizer.chat
            template = chat.wrap(_LIST_REQUEST % k) + FIRST_NUMBER if chat else spec.template
        spec = replace(spec, template=template, terminator="\n")
        return build_prompter(spec, dataset, tokenizer, context - tokens)
