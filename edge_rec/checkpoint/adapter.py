"""A PEFT adapter. Plain LoRA is folded into its base model's tensors as each is read."""

import math
import re
from pathlib import Path

from torch import Tensor

from edge_rec.checkpoint.locate import locate
from edge_rec.checkpoint.weights import EMBEDDING, HEAD, Weights, weight_files
from edge_rec.core.errors import UserError
from edge_rec.core.reading import read_json_object

CONFIG = "adapter_config.json"
_PLAIN_STARTS = (True, False, "gaussian")
"""The values of init_lora_weights that leave the base model's weights as they are."""
_PLAIN_OPTIONS = frozenset(
    {
        *("peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode", "revision"),
        *("base_model_name_or_path", "r", "lora_alpha", "use_rslora", "lora_dropout", "bias"),
        *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
        *("modules_to_save", "ensure_weight_tying", "init_lora_weights"),
        *("megatron_core", "qalora_group_size"),  # Always written, and idle without another option.
    }
)
"""If an adapter sets any other, peft merges it, with the whole model in memory."""
_PLAIN_FACTOR = re.compile(r"model\.layers\..*\.lora_[AB]\.weight")
# PEFT's versions have wrapped a tensor's name in each of these.
_WRAPPING = re.compile(r"^base_model\.model\.|\.(?:default|modules_to_save|base_layer)(?=\.)")


def base_of(adapter: Path) -> Path:
    config = read_json_object(adapter / CONFIG)
    is_mlx = "lora_parameters" in config or (adapter / "adapters.safetensors").exists()
    if is_mlx and "peft_type" not in config:
        raise UserError(
            f"{adapter} is an MLX adapter. Merge it with "
            "`mlx_lm.fuse --dequantize`, and pass the saved model."
        )
    named = str(config.get("base_model_name_or_path") or "")
    try:
        beside = adapter.parent / named
        return beside if named and (beside / "config.json").exists() else locate(named or "?")
    except UserError as error:
        raise UserError(
            f"{adapter} is a LoRA adapter, and its base model was not found. {error}\n"
            f"Set base_model_name_or_path in {adapter / CONFIG} to the base model's folder."
        ) from error


def read_adapter(adapter: Path) -> Weights:
    files = [adapter / f"adapter_model.{kind}" for kind in ("safetensors", "bin")]
    tensors = Weights([next((file for file in files if file.exists()), files[0])])
    if not tensors.shapes or any(0 in shape for shape in tensors.shapes.values()):
        raise UserError(
            f"{tensors.files[0]} holds no weights, or empty ones. That happens when an adapter is "
            "saved while DeepSpeed or FSDP has it sharded. Gather the weights, and save it again."
        )
    return tensors


def is_plain_lora(adapter: Path, tensors: Weights) -> bool:
    config = read_json_object(adapter / CONFIG)
    factors = [_WRAPPING.sub("", name) for name in tensors.shapes if "lora_" in name]
    return (
        config.get("peft_type") == "LORA"
        and config.get("init_lora_weights", True) in _PLAIN_STARTS
        and all(key in _PLAIN_OPTIONS for key, value in config.items() if value)
        and bool(factors)
        and all(map(_PLAIN_FACTOR.fullmatch, factors))
    )


class AdaptedWeights(Weights):
    """The adapter's whole tensors, such as a grown embedding, replace the base model's."""

    def __init__(self, adapter: Path, tensors: Weights, base: Path, tied: bool) -> None:
        super().__init__(weight_files(base), tied=tied)
        config = read_json_object(adapter / CONFIG)
        self._rank, alpha = config.get("r", 8), config.get("lora_alpha", 8)
        if not (isinstance(self._rank, int) and self._rank > 0 and isinstance(alpha, int | float)):
            raise UserError(f"{adapter / CONFIG} has no valid r and lora_alpha.")
        self._scale = alpha / (math.sqrt(self._rank) if config.get("use_rslora") else self._rank)
        self._adapter = tensors
        self.files += tensors.files
        stored = [name for name in tensors.shapes if ".original_module." not in name]
        self._names = {_WRAPPING.sub("", name): name for name in stored}
        own_embedding = EMBEDDING in self._names and HEAD not in self._names
        if tied and own_embedding and not config.get("ensure_weight_tying"):
            raise UserError(
                f"{adapter} has its own embedding but no head, and {base} ties the two, so its "
                "head is unknown. Merge it with PEFT's merge_and_unload, and pass the saved model."
            )
        for name, original in self._names.items():
            shape = tensors.shapes[original]
            layer, _, factor = name.removesuffix(".weight").rpartition(".lora_")
            if not layer:
                self.shapes[name] = shape
            elif not self._fits(layer, factor, shape):
                raise UserError(f"{adapter} holds {original}, which does not fit {base}.")

    def _fits(self, layer: str, factor: str, shape: tuple[int, ...]) -> bool:
        dense = self.shapes.get(f"{layer}.weight", (0, 0))
        paired = all(f"{layer}.lora_{side}.weight" in self._names for side in "AB")
        expected = (self._rank, dense[-1]) if factor == "A" else (dense[0], self._rank)
        return paired and shape == expected

    def stored(self, name: str) -> Tensor:
        own = self._names.get(name)
        tensor = self._adapter.stored(own) if own else super().stored(name)
        layer = name.removesuffix(".weight")
        if f"{layer}.lora_A.weight" not in self._names:
            return tensor
        a, b = (self._adapter[self._names[f"{layer}.lora_{side}.weight"]] for side in "AB")
        return tensor.float().addmm_(b, a, alpha=self._scale)
