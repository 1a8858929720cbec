"""--index is never ignored."""

from edge_rec.prompts.options import PromptOptions
from edge_rec.training.small_model.scratch import new_tokenizer
from tests.support.models import random_checkpoint


def test_a_model_without_the_code_tokens_is_refused(cli, dataset, data, titles_gguf, tmp_path):
    tokenizer = new_tokenizer(PromptOptions().completed("title"), dataset, 350)
    model = random_checkpoint(tmp_path / "c", dataset, tokenizer=tokenizer)
    flags = ("--data", data, "--index", data / "Tiny.index.json", "--out", tmp_path / "out")
    assert cli("convert", model, *flags).refused("lacks", "code tokens")
    assert cli("compress", model, *flags).refused("lacks", "code tokens")
    assert cli("eval", titles_gguf, *flags).refused("--index", "titles do not use")
