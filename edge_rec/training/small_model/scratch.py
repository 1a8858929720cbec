"""A new tokenizer and the shape of a new Llama."""

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import LlamaConfig, PreTrainedTokenizerFast

from edge_rec.checkpoint.tokenizer import CheckpointTokenizer
from edge_rec.data.dataset import Dataset
from edge_rec.prompts.encoding import build_prompter
from edge_rec.prompts.items import code_tokens, history_texts
from edge_rec.prompts.options import PromptOptions
from edge_rec.prompts.prompter import Prompter
from edge_rec.prompts.spec import PromptSpec
from edge_rec.training.recipe import LEAST_VOCABULARY, Recipe

_BOS, _EOS = "<s>", "</s>"


def new_tokenizer(spec: PromptSpec, dataset: Dataset, size: int) -> PreTrainedTokenizerFast:
    """Return a byte-level BPE of the catalogue's words, with any item codes as added tokens."""
    # llama.cpp refuses a BPE without merges, so there is always one pair to learn.
    corpus = [spec.opening, spec.separator, spec.closing, "  "]
    if spec.shows_text:
        corpus = corpus * 20 + list(history_texts(dataset, spec).values())
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=[_BOS, _EOS],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator(corpus, trainer)
    bpe.post_processor = processors.TemplateProcessing(
        single=f"{_BOS} $A", special_tokens=[(_BOS, bpe.token_to_id(_BOS))]
    )
    codes = code_tokens(dataset, spec.item_format)
    bpe.add_tokens([AddedToken(code, normalized=False) for code in codes])
    return PreTrainedTokenizerFast(tokenizer_object=bpe, bos_token=_BOS, eos_token=_EOS)


def item_prompter(
    dataset: Dataset, history: int | None
) -> tuple[Prompter, PreTrainedTokenizerFast]:
    """Return the prompter of a model that is never served: a start token, and a token an item."""
    spec = PromptOptions().replace(history=history).completed("atomic")
    tokenizer = new_tokenizer(spec, dataset, LEAST_VOCABULARY)
    prompter = build_prompter(spec, dataset, CheckpointTokenizer(tokenizer), spec.history + 2)
    return prompter, tokenizer


def new_config(recipe: Recipe, tokenizer: PreTrainedTokenizerFast) -> LlamaConfig:
    return LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=recipe.width,
        intermediate_size=recipe.feed_forward,
        num_hidden_layers=recipe.layers,
        num_attention_heads=recipe.heads,
        num_key_value_heads=recipe.kv_heads or recipe.heads,
        max_position_embeddings=recipe.context,
        tie_word_embeddings=recipe.tied_head,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
