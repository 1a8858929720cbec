"""The other engines that a user might serve a recommender with. Each gives a top list of paths."""

from pathlib import Path
from typing import Any

import ctranslate2
import torch
from interleaving import History, Paths

from edge_rec.checkpoint.checkpoint import Checkpoint
from edge_rec.checkpoint.weights import EMBEDDING, HEAD
from edge_rec.prompts.catalog import Ints
from edge_rec.prompts.prompter import Prompter
from edge_rec.runtime.options import ServingOptions


def trimmed_model(checkpoint: Checkpoint, rows: Ints) -> Any:
    """With only those rows of its tables, as `--trim-vocab` leaves them."""
    model = checkpoint.model()
    model.model.embed_tokens = torch.nn.Embedding.from_pretrained(
        checkpoint.weights[EMBEDDING][rows]
    )
    model.lm_head.weight = torch.nn.Parameter(
        checkpoint.weights[EMBEDDING if checkpoint.tied else HEAD][rows]
    )
    model.config.vocab_size = model.lm_head.out_features = len(rows)
    model.generation_config.eos_token_id = None
    return model


class TransformersPeer:
    """transformers' `generate`, held to the catalogue. One token an item needs only one pass."""

    def __init__(self, model: Any, prompter: Prompter) -> None:
        self._model, self._prompter = model, prompter
        self._following: dict[tuple[int, ...], set[int]] = {}
        for path in map(prompter.catalog.paths.__getitem__, range(len(prompter.catalog.ids))):
            for depth, token in enumerate(path):
                self._following.setdefault(tuple(path[:depth]), set()).add(token)
        self._first = torch.tensor(sorted(self._following[()]))

    @torch.inference_mode()
    def __call__(self, history: History) -> Paths:
        prompt = self._prompter.prompt(self._prompter.catalog.numbers(history)).tokens
        if self._prompter.longest_path == 1:
            logits = self._model(torch.tensor([prompt]), logits_to_keep=1).logits[0, 0]
            best = logits.log_softmax(-1)[self._first].topk(ServingOptions.k)
            tokens = self._first[best.indices].tolist()
            return dict(zip(zip(tokens), best.values.tolist(), strict=True))
        found = self._model.generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
            num_beams=ServingOptions.beams,
            num_return_sequences=ServingOptions.k,
            max_new_tokens=self._prompter.longest_path,
            length_penalty=0,
            prefix_allowed_tokens_fn=lambda _, ids: [
                *self._following[(*ids[len(prompt) :].tolist(),)]
            ],
            return_dict_in_generate=True,
            output_scores=True,
            pad_token_id=0,
        )
        paths = map(tuple, found.sequences[:, len(prompt) :].tolist())
        return dict(zip(paths, found.sequences_scores.tolist(), strict=True))


class CTranslate2Peer:
    """int8, by its own beam search. It cannot be held to a catalogue, so non-items are dropped."""

    def __init__(self, model: Any, prompter: Prompter, folder: Path, threads: int) -> None:
        self._prompter, paths = prompter, prompter.catalog.paths
        self._items = {tuple(paths[number]) for number in range(len(paths))}
        if not folder.exists():
            spec = ctranslate2.converters.transformers.LlamaLoader().get_model_spec(model)
            spec.register_vocabulary([str(token) for token in range(model.config.vocab_size)])
            spec.config.bos_token = spec.config.eos_token = spec.config.unk_token = "0"
            spec.config.layer_norm_epsilon = model.config.rms_norm_eps
            spec.validate()
            spec.optimize(quantization="int8")
            folder.mkdir()
            spec.save(str(folder))
        self._generator = ctranslate2.Generator(str(folder), intra_threads=threads)

    def __call__(self, history: History) -> Paths:
        prompter = self._prompter
        prompt = prompter.prompt(prompter.catalog.numbers(history)).tokens
        [found] = self._generator.generate_batch(
            [[str(token) for token in prompt]],
            beam_size=ServingOptions.beams,
            num_hypotheses=ServingOptions.beams,
            max_length=prompter.longest_path,
            min_length=prompter.longest_path,
            length_penalty=0,
            include_prompt_in_result=False,
            return_scores=True,
        )
        scored = zip(map(tuple, found.sequences_ids), found.scores, strict=True)
        return dict([pair for pair in scored if pair[0] in self._items][: ServingOptions.k])
