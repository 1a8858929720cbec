"""transformers and CTranslate2, each reading a prompt once for all its beams."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import ctranslate2
import numpy as np
import torch
from interleaving import History, Paths
from numpy.typing import NDArray
from peer_engine import PeerEngine
from torch import Tensor

from edge_rec.checkpoint.checkpoint import Checkpoint
from edge_rec.checkpoint.weights import EMBEDDING, HEAD
from edge_rec.prompts.catalog import Ints
from edge_rec.prompts.trie import ROOT, Allowed
from edge_rec.runtime.engines.base import START, Outputs
from edge_rec.runtime.files.bundle import Bundle
from edge_rec.runtime.options import ServingOptions
from edge_rec.scoring.scorer import Scorer, scorer_for

Tokens = tuple[int, ...]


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
    """This is `generate`, held to the catalogue by a logits processor that scores as we do."""

    def __init__(self, model: Any, bundle: Bundle, serving: ServingOptions, end: int) -> None:
        """`end` is a token that no answer has."""
        prompter = bundle.prompter
        self._model, self._prompter, self._serving, self._end = model, prompter, serving, end
        self._scoring = scoring = scorer_for(prompter, bundle.fit.under(serving.scoring))
        self._nodes: dict[Tokens, int] = {(): ROOT}
        self._forced: dict[Tokens, int] = {}
        for item in range(len(prompter.catalog.ids)):
            read: Tokens = ()
            for node in (way := scoring.trie.way_to(item)):
                run = [scoring.trie.token.item(node)] if node == way[-1] else scoring.run(node)
                self._forced |= {(*read, *run[:n]): run[n] for n in range(1, len(run))}
                self._nodes[read := (*read, *run)] = node

    def _scores(self, scoring: Scorer, start: int, ids: Tensor, given: Tensor) -> Tensor:
        trie, scores = scoring.trie, np.full(given.shape, -1e9, np.float32)
        for row, logits, read in zip(
            scores, given.numpy(), map(tuple, ids[:, start:].tolist()), strict=True
        ):
            if read in self._forced:
                row[self._forced[read]] = 0
            elif (node := self._nodes.get(read)) is None or trie.ending[node]:
                row[self._end] = 0
            else:
                children, count = trie.children(np.array([node]))
                row[trie.token[children]] = scoring.of_children(
                    children, count, logits[trie.token[children]]
                )
        return torch.from_numpy(scores)

    @torch.inference_mode()
    def __call__(self, history: History) -> Paths:
        catalog, beams = self._prompter.catalog, self._serving.beams
        prompt = torch.tensor([self._prompter.prompt(seen := catalog.numbers(history)).tokens])
        scoring = self._scoring.after(seen)
        process = partial(self._scores, scoring, prompt.shape[1])
        if self._prompter.longest_path == 1:  # One pass is enough.
            logits = self._model(prompt, logits_to_keep=1).logits[0]
            scores, tokens = process(prompt, logits.log_softmax(1))[0].topk(beams)
            answers = tokens[:, None]
        else:
            cache = self._model.model(prompt[:, :-1], use_cache=True).past_key_values
            cache.batch_repeat_interleave(beams)
            found = self._model.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                past_key_values=cache,
                num_beams=beams,
                num_return_sequences=beams,
                max_new_tokens=self._prompter.longest_path,
                length_penalty=0,
                logits_processor=[process],
                return_dict_in_generate=True,
                output_scores=True,
                eos_token_id=self._end,
                pad_token_id=self._end,
            )
            scores, answers = found.sequences_scores, found.sequences[:, prompt.shape[1] :]
        leaves = [self._nodes[(*(t for t in a if t != self._end),)] for a in answers.tolist()]
        paths = [*zip(leaves, scores.tolist(), strict=True)]
        best = scoring.shares.best_items(paths, Allowed(scoring.trie), self._serving.k)
        return {tuple(catalog.paths[item]): score for item, score in best}


class CTranslate2Engine(PeerEngine):
    """This is int8. Its own search cannot be held to a catalogue, and it has no tree of tokens.

    So the prompt is its cached `static_prompt`, and each step reads a branch from there.
    """

    def __init__(self, model: Any, folder: Path, threads: int) -> None:
        super().__init__()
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
        self._vocabulary = model.config.vocab_size
        self._sequences: list[list[str]] = []
        self._prompt: list[str] | None = None

    def rewind(self, count: int) -> None:
        super().rewind(count)
        del self._sequences[count:]
        self._prompt = None

    def _forward(
        self, first: int, tokens: list[int], parents: list[int], asking: NDArray[np.bool_]
    ) -> Iterator[Outputs]:
        for token, parent in zip(tokens, parents, strict=True):
            self._sequences.append(
                [*([] if parent == START else self._sequences[parent]), str(token)]
            )
        asked = [self._sequences[first + place] for place in asking.nonzero()[0]]
        logits = np.empty((len(asked), self._vocabulary), np.float32)
        if asked and self._prompt is None:
            self._prompt = asked[0][:-1]
        for length in {*map(len, asked)}:
            rows = [row for row, sequence in enumerate(asked) if len(sequence) == length]
            found = self._generator.generate_batch(
                [asked[row][len(self._prompt or ()) :] for row in rows],
                static_prompt=self._prompt or None,
                max_length=1,
                end_token=[],
                include_prompt_in_result=False,
                return_logits_vocab=True,
            )
            logits[rows] = [np.array(result.logits[0][0]) for result in found]
        yield Outputs(logits)
