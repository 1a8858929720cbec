"""A PEFT LoRA adapter, folded into its base model's tensors as each is read."""

import math
import re
from pathlib import Path

from torch import Tensor

from edge_rec.checkpoint.checkpoint import EMBEDDING, HEAD
from edge_rec.checkpoint.locate import locate
from edge_rec.checkpoint.weights import Weights, weight_files
from edge_rec.core.errors import UserError
from edge_rec.core.reading import read_json_object

CONFIG = "adapter_config.json"
_UNSUPPORTED = ("use_dora", "rank_pattern", "alpha_pattern", "layer_replication", "fan_in_fan_out")
# PEFT's versions have wrapped a tensor's name in each of these.
_WRAPPING = re.compile(r"^base_model\.model\.|\.(?:default|modules_to_save|base_layer)(?=\.)")


def base_of(adapter: Path) -> Path:
    named = str(read_json_object(adapter / CONFIG).get("base_model_name_or_path") or "")
    try:
        beside = adapter.parent / named
        return beside if named and (beside / "config.json").exists() else locate(named or "?")
    except UserError as error:
        raise UserError(
            f"{adapter} is a LoRA adapter, and its base model was not found. {error}\n"
            f"Set base_model_name_or_path in {adapter / CONFIG} to the base model's folder."
        ) from error


class AdaptedWeights(Weights):
    """The adapter's whole tensors, such as a grown embedding, replace the base model's."""

    def __init__(self, adapter: Path, base: Path, tied: bool) -> None:
        super().__init__(weight_files(base))
        config = read_json_object(adapter / CONFIG)
        unsupported = [option for option in _UNSUPPORTED if config.get(option)]
        if config.get("peft_type") != "LORA" or unsupported:
            kind = ", ".join(unsupported) or config.get("peft_type")
            raise UserError(
                f"{adapter} is not plain LoRA ({kind})."
                " Merge it with PEFT's merge_and_unload, and pass the saved model."
            )
        self._alpha, self._stabilised = config.get("lora_alpha", 8), config.get("use_rslora")
        files = [adapter / f"adapter_model.{kind}" for kind in ("safetensors", "bin")]
        self._adapter = Weights([next((file for file in files if file.exists()), files[0])])
        self.files += self._adapter.files
        stored = [name for name in self._adapter.shapes if ".original_module." not in name]
        self._names = {_WRAPPING.sub("", name): name for name in stored}
        own_embedding = EMBEDDING in self._names and HEAD not in self._names
        if tied and own_embedding and not config.get("ensure_weight_tying"):
            raise UserError(
                f"{adapter} has its own embedding but no head, and {base} ties the two, so its "
                "head is unknown. Merge it with PEFT's merge_and_unload, and pass the saved model."
            )
        for name, original in self._names.items():
            shape = self._adapter.shapes[original]
            layer, _, factor = name.removesuffix(".weight").rpartition(".lora_")
            if not layer:
                self.shapes[name] = shape
            elif not self._fits(layer, factor, shape):
                raise UserError(f"{adapter} holds {original}, which does not fit {base}.")

    def _fits(self, layer: str, factor: str, shape: tuple[int, ...]) -> bool:
        dense = self.shapes.get(f"{layer}.weight")
        paired = all(f"{layer}.lora_{side}.weight" in self._names for side in "AB")
        axis = 1 if factor == "A" else 0
        return factor in ("A", "B") and paired and dense is not None and dense[axis] == shape[axis]

    def stored(self, name: str) -> Tensor:
        own = self._names.get(name)
        tensor = self._adapter.stored(own) if own else super().stored(name)
        layer = name.removesuffix(".weight")
        if f"{layer}.lora_A.weight" not in self._names:
            return tensor
        a, b = (self._adapter[self._names[f"{layer}.lora_{side}.weight"]] for side in "AB")
        scale = self._alpha / (math.sqrt(len(a)) if self._stabilised else len(a))
        return tensor.float().addmm_(b, a, alpha=scale)
