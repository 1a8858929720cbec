import io
import json
from contextlib import contextmanager

import numpy as np
import pytest
import sentencepiece
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from edge_rec.checkpoint.opening import open_checkpoint
from edge_rec.compression.compress import compress
from edge_rec.compression.options import CompressOptions
from edge_rec.conversion.convert import convert
from edge_rec.conversion.options import ConvertOptions
from edge_rec.core.errors import UserError
from edge_rec.data.split import held_out
from edge_rec.prompts.items import code_tokens
from edge_rec.prompts.options import PromptOptions
from edge_rec.training.options import TrainOptions
from edge_rec.training.plan import plan_training
from edge_rec.training.small_model.scratch import new_tokenizer
from edge_rec.training.train import train
from tests.support.oracles import serve

TITLES, CODES = PromptOptions(item_format="title"), PromptOptions(item_format="semantic")
CHATML = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def bpe_tokenizer(dataset, *, special_codes=False):
    tokenizer = new_tokenizer(TITLES.completed("title"), dataset, 350)
    tokenizer.add_tokens(code_tokens(dataset, "semantic"), special_tokens=special_codes)
    return tokenizer


def sentencepiece_tokenizer(dataset, folder, *, special_codes=False):
    """As LC-Rec makes one: LLaMA's kind of tokenizer.model, and then `add_tokens`."""
    lines = [*dataset.titles.values(), *dataset.descriptions.values(), "The user bought, then:"]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "add_eos_token": False}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(code_tokens(dataset, "semantic"), special_tokens=special_codes)
    return tokenizer


def random_model(vocabulary, model_type="llama", **settings):
    """Weights large enough that a mistake shows, with no norm at one and no bias at zero."""
    torch.manual_seed(0)
    shape = {
        "vocab_size": vocabulary,
        "hidden_size": 128,
        "intermediate_size": 192,
        "num_hidden_layers": 2,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "initializer_range": 0.08,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **shape | settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model.eval()


def save(model, tokenizer, folder, **options):
    model.save_pretrained(folder, **options)
    tokenizer.save_pretrained(folder)
    return folder


def random_checkpoint(folder, dataset, model_type="llama", tokenizer=None, **settings):
    tokenizer = tokenizer or bpe_tokenizer(dataset)
    return save(random_model(len(tokenizer), model_type, **settings), tokenizer, folder)


def to_gguf(folder, dataset, out, quant="f32", prompt=TITLES, options=None, **spec):
    checkpoint = open_checkpoint(str(folder))
    convert(
        checkpoint,
        dataset,
        out,
        prompt=prompt.replace(**spec),
        options=options or ConvertOptions(quant=quant),
    )
    return out


def train_model(dataset, out, *, prompt, recipe, **options):
    return train(plan_training(dataset, prompt, TrainOptions(**options), recipe), out)


def factor(folder, dataset, out, prompt=TITLES, **options):
    options = CompressOptions(
        **{"method": "od-llm", "calibration": 32, "rank_multiple": 1} | options
    )
    compress(open_checkpoint(str(folder)), dataset, out, prompt=prompt, options=options)
    return out


@contextmanager
def unless_downloadable(name):
    try:
        yield
    except UserError as error:
        if "did not supply" not in str(error):
            raise
        pytest.skip(f"{name} cannot be downloaded here")


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def hit_rate_at_three(folder, dataset, out):
    """Chance is 0.1, and the habit in the data allows 1."""
    with serve(to_gguf(folder, dataset, out, prompt=PromptOptions()), k=3) as recommender:
        cases = held_out(dataset, "test")
        return np.mean(
            [c.target in [i.id for i in recommender.rank(c.history).items] for c in cases]
        )
