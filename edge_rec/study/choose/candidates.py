"""Lists the variants that a search may try, and works out their sizes before any is built."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import numpy as np

from edge_rec.checkpoint.checkpoint import Checkpoint
from edge_rec.checkpoint.fitting import scoring_fit
from edge_rec.checkpoint.weights import EMBEDDING, HEAD, Shape
from edge_rec.compression.options import CALIBRATION, CompressOptions
from edge_rec.compression.plan import linear_shapes
from edge_rec.compression.ranks import choose_ranks, parameters
from edge_rec.compression.steps.narrow import narrowed_config
from edge_rec.compression.tables import share_of_a_rank
from edge_rec.conversion.convert import contents_of
from edge_rec.conversion.options import ConvertOptions
from edge_rec.conversion.quantize.ggml_types import GgmlType, stored_bytes
from edge_rec.conversion.quantize.mixes import TABLES, stored_types
from edge_rec.conversion.write.architecture import gguf_name
from edge_rec.conversion.write.contents import Contents, LazyTensor
from edge_rec.conversion.write.padding import padded
from edge_rec.conversion.write.writer import as_stored, metadata_bytes
from edge_rec.core.errors import UserError
from edge_rec.data.dataset import Dataset
from edge_rec.evaluation.leakage import having_read
from edge_rec.prompts.prompter import Prompter
from edge_rec.runtime.files.bundle import Bundle
from edge_rec.study.variants import SEARCH_REFERENCE, Variant

_MULTIPLE = 32
_MOST_FOR_ANCHORED = 2 * 10**7
"""Beyond this many parameters, anchored takes minutes to plan, so od-llm is used."""
_FISHER_CALIBRATION = 96
"""With this many samples, fisher takes about as long as od-llm with the usual number."""
_BYTES_PER_TENSOR, _BYTES_OF_RECORDS = 80, 1000


class _Layers(NamedTuple):
    """The share of the layers' parameters that narrowing keeps, or that factoring keeps."""

    narrowed: float | None = None
    factored: float | None = None
    by_fisher: bool = False


# Rough guesses at what each change loses once it is trained. They only order the screening.
_LAYERS = {
    _Layers(): 0.0,
    _Layers(factored=0.5, by_fisher=True): 0.008,
    _Layers(factored=0.5): 0.012,
    _Layers(narrowed=0.5): 0.02,
    _Layers(factored=0.25, by_fisher=True): 0.03,
    _Layers(factored=0.25): 0.035,
}
_TABLE_RANKS = {None: 0.0, 192: 0.004, 128: 0.014, 96: 0.025, 64: 0.05}
_LAYER_TYPES = {"q8_0": 0.0, "q4_0": 0.002, "q2_0": 0.03}
_TABLE_TYPES = {"q8_0": 0.0, "q4_0": 0.003, "q2_0": 0.012}
_HALF_THE_BLOCKS, _ONE_BLOCK = 0.004, 0.03

# The time of one product by type, and of a matmul's start and a softmax's row in such products.
_SLOWNESS: dict[int, float] = {GgmlType.Q4_0: 0.6, GgmlType.Q2_0: 1.8}
_EACH_MATMUL, _EACH_LOGIT = 1e4, 60


class Work(NamedTuple):
    """The time for a token that is read, and for one whose continuations are scored."""

    token: float
    output: float


@dataclass(frozen=True, eq=False)
class Candidate:
    variant: Variant
    """The variant as built in closed form, and rounded to the nearest."""
    file_bytes: int
    parameters: int
    work: Work
    guessed_losses: tuple[float, ...]
    """There is one guess for each kind of change."""

    @property
    def guessed_loss(self) -> float:
        return sum(self.guessed_losses)

    def is_dominated_by(self, other: "Candidate") -> bool:
        """Tell whether it gives up all that the other does, and so cannot be better."""
        return all(a >= b for a, b in zip(self.guessed_losses, other.guessed_losses, strict=True))


def candidate_space(
    dense: Checkpoint, prompter: Prompter, dataset: Dataset, seed: int, *, trim_vocab: bool = True
) -> "CandidateSpace":
    # A file whose prompts hold text keeps its tokenizer, so that `prompt` can show them.
    common = ConvertOptions(
        trim_vocab=trim_vocab, drop_tokenizer=not prompter.spec.shows_text, seed=seed
    )
    provenance = having_read(dense.provenance, dataset)  # It takes room in every file.
    fit = scoring_fit(dense, prompter, dataset)
    contents = contents_of(dense, Bundle(prompter, "", provenance, fit))
    stored = as_stored(contents, common)
    rows = next(t.shape[0] for t in stored.tensors if t.name == TABLES[0])
    # One token an item makes short samples, so the refit needs more of them.
    samples = CALIBRATION * (1 if prompter.longest_prompt > 40 else 3)
    compression = CompressOptions(calibration=samples, seed=seed)
    return CandidateSpace(dense, contents, compression, common, rows, metadata_bytes(stored))


@dataclass(frozen=True)
class CandidateSpace:
    _dense: Checkpoint
    _contents: Contents
    _compression: CompressOptions
    _conversion: ConvertOptions
    """The options of both steps that all candidates share."""
    _rows: int
    """The number of tokens that a candidate keeps."""
    _metadata_bytes: int

    @property
    def _blocks(self) -> int:
        return int(self._dense.config.num_hidden_layers)

    @property
    def reference(self) -> Candidate:
        dense = self._dense
        return self._candidate(SEARCH_REFERENCE, dense.shapes, dense.config.vocab_size, ())

    def __iter__(self) -> Iterator[Candidate]:
        depths = {max(1, round(self._blocks / 2 ** (n / 2))) for n in range(20)}
        for blocks, layers, rank in product(sorted(depths), _LAYERS, _TABLE_RANKS):
            with suppress(UserError):  # This model is too small for that.
                compressions, shapes = self._structure(blocks, layers, rank)
                depth = _HALF_THE_BLOCKS * math.log2(self._blocks / blocks)
                depth += _ONE_BLOCK * (blocks == 1 < self._blocks)
                # Neither way to factor dominates the other, so both can be screened.
                by_fisher = _LAYERS[layers] * layers.by_fisher
                losses = depth, by_fisher, _LAYERS[layers] - by_fisher, _TABLE_RANKS[rank]
                yield from self._quantized(compressions, shapes, losses)

    def _quantized(
        self,
        compressions: list[CompressOptions],
        shapes: dict[str, Shape],
        losses: tuple[float, ...],
    ) -> Iterator[Candidate]:
        *_, first, last = None, None, *compressions
        for quant, tables in product(_LAYER_TYPES, _TABLE_TYPES):
            if quant != "q2_0" or self._dense.config.hidden_size % 64 == 0:
                conversion = self._conversion.replace(quant=quant, table_quant=tables)
                guesses = (*losses, _LAYER_TYPES[quant], _TABLE_TYPES[tables])
                yield self._candidate(Variant(last, conversion, first), shapes, self._rows, guesses)

    def _structure(
        self, blocks: int, layers: _Layers, rank: int | None
    ) -> tuple[list[CompressOptions], dict[str, Shape]]:
        """Return the compressions that give these blocks, layers and tables, and their shapes."""
        dense, source, steps = self._dense, self._dense, list[CompressOptions]()
        common = self._compression
        if rank and (layers.narrowed or rank * share_of_a_rank(dense) > 0.9):
            raise UserError("The tables cannot have that rank.")
        if blocks < self._blocks:
            keep = math.ceil(1000 * blocks / self._blocks) / 1000
            steps.append(common.replace(method="shallow", keep=keep))
        if layers.narrowed:
            source = replace(dense, config=narrowed_config(dense, layers.narrowed, _MULTIPLE))
            steps.append(common.replace(method="narrow", keep=layers.narrowed))
        shapes = {
            n: s
            for n, s in source.shapes.items()
            if ".layers." not in n or int(n.split(".")[2]) < blocks
        }
        linears = {n: s for n, s in linear_shapes(source).items() if f"{n}.weight" in shapes}
        if layers.factored or rank:
            is_large = layers.factored and parameters(linears, {}) > _MOST_FOR_ANCHORED
            method, keep = "od-llm" if is_large else "anchored", layers.factored or 1.0
            if layers.by_fisher:
                method, common = "fisher", common.replace(calibration=_FISHER_CALIBRATION)
            tables = rank and (math.floor(1000 * rank * share_of_a_rank(dense)) + 1) / 1000
            steps.append(common.replace(method=method, keep=keep, keep_tables=tables))
        if layers.factored:
            for layer, r in choose_ranks(linears, layers.factored, _MULTIPLE).items():
                m, n = shapes.pop(f"{layer}.weight")
                shapes |= {f"{layer}.left": (m, r), f"{layer}.right": (r, n)}
        if rank:
            rows, width = shapes[EMBEDDING]
            shapes |= {name: (rows, rank) for name in (EMBEDDING, HEAD) if name in shapes}
            shapes |= {"model.embed_tokens.left": (width, rank), "lm_head.right": (rank, width)}
        return steps, shapes

    def _candidate(
        self, variant: Variant, shapes: dict[str, Shape], rows: int, losses: tuple[float, ...]
    ) -> Candidate:
        head = EMBEDDING if self._dense.tied else HEAD
        tensors = [
            LazyTensor(
                gguf_name(name, self._dense.family),
                (rows, shape[1]) if name in (EMBEDDING, HEAD) else shape,
                lambda: np.empty(0),
                name == head,
            )
            for name, shape in shapes.items()
        ]
        tensors = padded(replace(self._contents, tensors=tensors), variant.conversion).tensors
        kinds = stored_types(tensors, variant.conversion)
        times = {
            t.name: math.prod(t.shape) * _SLOWNESS.get(kinds[t.name], 1) + _EACH_MATMUL
            for t in tensors
        }
        in_blocks = sum(time for name, time in times.items() if name.startswith("blk."))
        work = Work(in_blocks, times[gguf_name(head, self._dense.family)] + rows * _EACH_LOGIT)
        stored = sum(stored_bytes(kinds[t.name], t.shape) + _BYTES_PER_TENSOR for t in tensors)
        size = self._metadata_bytes + _BYTES_OF_RECORDS + stored
        return Candidate(variant, size, sum(math.prod(t.shape) for t in tensors), work, losses)
