"""The model families that edge-rec can compress, convert and run on its `ggml` engine."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    architecture: str
    """llama.cpp's name for the family, which prefixes its GGUF keys."""
    rotates_pairs: bool
    """If set, RoPE turns neighbouring channels in the GGUF, where transformers turns halves."""
    normalises_heads: bool = False
    """Whether each query and key head passes through an RMS norm."""
    may_drop_heads: bool = True
    """Whether llama.cpp loads a model with heads that do not add up to the width."""
    unrotated_every: int | None = None
    """Each block of this many has no RoPE. No GGUF key says so: llama.cpp fixes it."""
    is_gemma: bool = False
    """Gemma 3 scales its embedding by √width, gates by GELU, and has a norm after each sublayer."""

    def rotates(self, block: int) -> bool:
        return not self.unrotated_every or (block + 1) % self.unrotated_every > 0

    @property
    def norms(self) -> dict[str, str]:
        """Return the GGUF names of a block's norms."""
        return _NORMS | (_GEMMA_NORMS if self.is_gemma else {})


FAMILIES = {
    "llama": Family("llama", rotates_pairs=True),
    "mistral": Family("llama", rotates_pairs=True),
    "qwen2": Family("qwen2", rotates_pairs=False, may_drop_heads=False),
    "qwen3": Family("qwen3", rotates_pairs=False, normalises_heads=True),
    "smollm3": Family("smollm3", rotates_pairs=True, unrotated_every=4),
    "gemma3_text": Family("gemma3", rotates_pairs=False, normalises_heads=True, is_gemma=True),
}
"""The keys are the `model_type` of a Hugging Face config."""

LINEAR_GROUPS = (
    {"self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k", "self_attn.v_proj": "attn_v"},
    {"self_attn.o_proj": "attn_output"},
    {"mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up"},
    {"mlp.down_proj": "ffn_down"},
)
"""Maps a block's linear layers to GGUF names, in running order, grouped by input."""

LINEARS = {name: gguf for group in LINEAR_GROUPS for name, gguf in group.items()}

_NORMS = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
}
_GEMMA_NORMS = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


def query_divisor(family: Family, blocks: int, width: int, heads: int, head_size: int) -> int:
    """Return the number by whose root llama.cpp divides the queries. No GGUF key states it."""
    is_gemma_27b = family.is_gemma and blocks == 62
    return width // heads if is_gemma_27b else head_size
