"""Recipes: what to train, and how."""

from typing import Literal, Self

from pydantic import Field, model_validator

from edge_rec.core.settings import Settings
from edge_rec.prompts.spec import ItemFormat


class Schedule(Settings):
    """What all kinds of training share."""

    optimizer: Literal["adamw", "muon"] = "muon"
    epochs: int = Field(default=8, ge=1)
    batch_tokens: int = Field(default=3072, ge=1)
    learning_rate: float = Field(default=5e-3, gt=0)
    weight_decay: float = Field(default=0.1, ge=0)
    dropout: float = Field(default=0.15, ge=0, lt=1)


class Ranking(Schedule):
    """The first stage of a model with one token an item."""

    width: int = Field(default=96, ge=2)
    epochs: int = Field(default=10, ge=1)
    batch_tokens: int = Field(default=2048, ge=1)
    dropout: float = Field(default=0.2, ge=0, lt=1)


class Recipe(Schedule):
    """A Llama to train from scratch."""

    item_format: ItemFormat | None = None
    """The format to use unless another is asked for."""
    minutes: float = Field(default=24, gt=0)
    layers: int = Field(default=2, ge=1)
    width: int = Field(default=256, ge=2)
    feed_forward: int = Field(default=768, ge=1)
    heads: int = Field(default=4, ge=1)
    kv_heads: int | None = Field(default=None, ge=1)
    tied_head: bool = False
    context: int = Field(default=1024, ge=8)
    vocabulary: int = Field(default=4096, ge=260)
    ranker: Ranking | None = None

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError("width must be a multiple of twice the heads")
        if self.heads % (self.kv_heads or self.heads):
            raise ValueError("heads must be a multiple of kv_heads")
        return self

    @model_validator(mode="after")
    def _ranker_fits(self) -> Self:
        if self.ranker is None:
            return self
        if not self.tied_head or self.kv_heads not in (None, self.heads):
            raise ValueError("[ranker] needs tied_head = true, and as many kv_heads as heads")
        if (
            self.ranker.width % (head := self.width // self.heads)
            or self.ranker.width >= self.width
        ):
            raise ValueError(f"ranker.width must be under width, and a multiple of a head's {head}")
        return self


class Tuning(Schedule):
    """The fine-tuning of a pretrained model."""

    optimizer: Literal["adamw", "muon"] = "adamw"
    epochs: int = Field(default=3, ge=1)
    batch_tokens: int = Field(default=512, ge=1)
    learning_rate: float = Field(default=2e-4, gt=0)
    weight_decay: float = Field(default=0.01, ge=0)
    dropout: float = Field(default=0, ge=0, lt=1)
    minutes: float = Field(default=60, gt=0)
    lora_rank: int | None = Field(default=None, ge=1)
    precision: Literal["float32", "bfloat16"] = "float32"
    """Of the weights that LoRA leaves frozen."""


BUILT_IN: dict[ItemFormat, Recipe] = {
    "semantic": Recipe(),
    "title": Recipe(dropout=0.1),
    "atomic": Recipe(
        item_format="atomic",
        width=160,
        feed_forward=192,
        heads=5,
        tied_head=True,
        ranker=Ranking(),
        optimizer="adamw",
        epochs=3,
        batch_tokens=2048,
        learning_rate=2e-3,
        weight_decay=0,
        dropout=0,
    ),
}
