"""From a file and a resolved way of answering to the object that answers requests."""

from dataclasses import replace
from typing import TYPE_CHECKING

from edge_rec.data.dataset import Dataset
from edge_rec.prompts.prompter import Prompter
from edge_rec.runtime.files.bundle import Bundle
from edge_rec.runtime.files.gguf_file import GgufFile
from edge_rec.runtime.options import ServingOptions, check_options
from edge_rec.runtime.search.searcher import Searcher
from edge_rec.scoring.fit import ScoringFit

if TYPE_CHECKING:
    from edge_rec.runtime.search.free_text import ListWriter

# The imports inside the functions keep a process that only ranks small.


def prompter_and_fit(
    file: GgufFile, bundle: Bundle, serving: ServingOptions, dataset: Dataset | None = None
) -> tuple[Prompter, ScoringFit]:
    """Return what the file answers with. A missing fit is made, on a `dataset`'s validation."""
    check_options(serving.search, vars(serving))
    prompter, fit = bundle.prompter, bundle.fit
    if serving.writes_lists:
        from edge_rec.runtime.search.free_text import list_prompter

        prompter = list_prompter(file, bundle, serving)
        if prompter.spec != bundle.prompter.spec:  # The priors are those of another prompt.
            fit = replace(fit, priors=None)
    if serving.scoring == "catalogue" and not fit.has_priors:
        from edge_rec.runtime.search.fitting import fit_of_file

        fit = fit_of_file(file, prompter, fit, dataset, serving)
    return prompter, fit


def open_answerer(
    file: GgufFile, bundle: Bundle, serving: ServingOptions
) -> "Searcher | ListWriter":
    prompter, fit = prompter_and_fit(file, bundle, serving)
    if serving.writes_lists:
        from edge_rec.runtime.search.free_text import ListWriter

        return ListWriter(file, prompter, fit, serving)
    return Searcher(file, prompter, fit, serving, remember=True)
