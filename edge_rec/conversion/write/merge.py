"""`--merge`: factors multiplied back into dense layers, for other tools. It saves nothing."""

from dataclasses import replace

from edge_rec.conversion.write.contents import Contents, LazyTensor
from edge_rec.core.errors import UserError


def merged(contents: Contents) -> Contents:
    tensors = {tensor.name: tensor for tensor in contents.tensors}
    if not any(name.endswith(".left") for name in tensors):
        raise UserError("--merge multiplies factors back, and this model has none.")
    if widening := tensors.pop("token_embd.left", None):
        table = tensors["token_embd.weight"]
        head = tensors.pop("output.weight", table)
        tensors["output.weight"] = _product("output", head, tensors.pop("output.right"))
        basis = replace(widening, shape=widening.shape[::-1], load=lambda: widening.load().T)
        tensors[table.name] = replace(_product("token_embd", table, basis), is_head=False)
    dense = []
    for name, tensor in tensors.items():
        layer, _, part = name.rpartition(".")
        if part == "left":
            dense.append(_product(layer, tensor, tensors[f"{layer}.right"]))
        elif part != "right":
            dense.append(tensor)
    bundle = replace(contents.bundle, provenance={**contents.bundle.provenance, "merged": True})
    return replace(contents, tensors=dense, bundle=bundle)


def _product(layer: str, left: LazyTensor, right: LazyTensor) -> LazyTensor:
    shape = left.shape[0], right.shape[1]
    return LazyTensor(
        f"{layer}.weight", shape, lambda: left.load() @ right.load(), left.is_head, gram=right.gram
    )
