import pytest

from edge_rec.evaluation.evaluate import evaluate
from edge_rec.evaluation.options import EvalProtocol, ExecutionOptions
from edge_rec.prompts.options import PromptOptions
from tests.support.datasets import tiny_dataset, write_dataset
from tests.support.models import CODES, to_gguf
from tests.support.processes import lists_of


@pytest.fixture(scope="session")
def long_run(dense, shared):
    """The arguments of an `eval` that lasts long enough to be broken off, and its lists."""
    dataset, folder = tiny_dataset(users=500), shared / "long"
    data = write_dataset(dataset, folder / "data")
    model = to_gguf(dense, dataset, folder / "m.gguf", "q4_0", prompt=CODES)
    settings = {
        "protocol": EvalProtocol(),
        "prompt": PromptOptions(),
        "execution": ExecutionOptions(threads=1),
    }
    evaluate(str(model), dataset, folder / "run", **settings)
    return ("eval", model, "--data", data, "--threads", 1), lists_of(folder / "run")
