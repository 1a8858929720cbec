"""Any adapter but plain LoRA, merged by peft, and held to the scores that it gave before."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from edge_rec.checkpoint.adapter import CONFIG
from edge_rec.checkpoint.checkpoint import Checkpoint
from edge_rec.checkpoint.weights import Weights
from edge_rec.core.errors import UserError
from edge_rec.core.reading import read_json_object

_REPEATABLE_STARTS = (True, False, "gaussian", "orthogonal", "eva", "pissa", "olora")
"""The others change the base model in a way that takes data or chance, and is not in the folder."""
_TOLERANCE = 1e-2
"""The largest error allowed, in nats. Rounding stays far below it, and a faulty merge far above."""
_PROBE_TOKENS = 32


class MergedWeights(Weights):
    def __init__(self, adapter: Path, tensors: Weights, base: Checkpoint) -> None:
        super().__init__([])
        try:
            with (
                torch.no_grad(),
                torch.random.fork_rng([]),
                warnings.catch_warnings(action="ignore"),
            ):
                self._tensors = _merged(adapter, tensors, base)
        except (UserError, MemoryError):
            raise
        except Exception as error:  # peft raises whatever a faulty option leads to.
            raise UserError(
                f"{adapter} cannot be merged exactly: {str(error)[:300]}\nMerge it where it was "
                "trained, with PEFT's merge_and_unload, and pass the saved model."
            ) from error
        self.files = [*base.weights.files, *tensors.files]
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self._tensors.items()}

    def stored(self, name: str) -> Tensor:
        return self._tensors[name].clone()


def _merged(adapter: Path, tensors: Weights, base: Checkpoint) -> dict[str, Tensor]:
    import peft

    stated, config = (
        read_json_object(adapter / CONFIG),
        peft.PeftConfig.from_pretrained(str(adapter)),
    )
    if (start := stated.get("init_lora_weights", True)) not in _REPEATABLE_STARTS:
        raise ValueError(f"init_lora_weights is {start!r}, which cannot be repeated.")
    if unknown := [key for key, value in stated.items() if value and not hasattr(config, key)]:
        raise ValueError(f"this peft does not know its option {unknown[0]}.")
    model = base.model()
    tables = [
        shape[0]
        for name, shape in tensors.shapes.items()
        if "embed_tokens" in name and name.endswith(".weight")
    ]
    if tables and tables[0] != model.config.vocab_size:
        model.resize_token_embeddings(tables[0], mean_resizing=False)
    wrapped = peft.get_peft_model(model, config).eval()
    expected = peft.get_peft_model_state_dict(wrapped, save_embedding_layers=False)
    if missing := expected.keys() - tensors.shapes.keys():
        raise ValueError(f"its config calls for {min(missing)}, which it lacks.")
    loaded = peft.set_peft_model_state_dict(wrapped, {n: tensors[n] for n in tensors.shapes})
    if loaded.unexpected_keys:
        raise ValueError(f"its config has no place for {loaded.unexpected_keys[0]}.")

    rows = model.config.vocab_size
    probe = torch.linspace(0, rows - 1, _PROBE_TOKENS).long()[None]
    before = wrapped(input_ids=probe).logits.log_softmax(-1)
    _untie(model.lm_head)
    merged = wrapped.merge_and_unload()
    if not (error := (merged(probe).logits.log_softmax(-1) - before).abs().max()) < _TOLERANCE:
        raise ValueError(f"merging changes its scores by {error:.2g} nats.")
    return dict(merged.state_dict())


def _untie(head: Any) -> None:
    """What is merged into the embedding must not reach the head through a shared tensor."""
    for layer in head.modules():
        if isinstance(layer, nn.Linear):
            layer.weight = nn.Parameter(layer.weight.clone())
