"""Recipes: the shape of a model to train from scratch, and how to train it."""

from typing import Self

from pydantic import Field, model_validator

from edge_rec.core.settings import Settings
from edge_rec.prompts.spec import ItemFormat


class Recipe(Settings):
    layers: int = Field(2, ge=1)
    width: int = Field(256, ge=2)
    feed_forward: int = Field(768, ge=1)
    heads: int = Field(4, ge=1)
    kv_heads: int | None = Field(None, ge=1)
    tied_head: bool = True
    context: int = Field(1024, ge=8)
    vocabulary: int = Field(4096, ge=260)
    epochs: int = Field(12, ge=1)
    batch_tokens: int = Field(2048, ge=1)
    learning_rate: float = Field(3e-3, gt=0)
    weight_decay: float = Field(0.1, ge=0)
    dropout: float = Field(0.15, ge=0, lt=1)
    minutes: float = Field(24, gt=0)

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError("width must be a multiple of twice the heads")
        if self.heads % (self.kv_heads or self.heads):
            raise ValueError("heads must be a multiple of kv_heads")
        return self


BUILT_IN: dict[ItemFormat, Recipe] = {
    "semantic": Recipe(),
    "title": Recipe(epochs=8, dropout=0.1, learning_rate=2e-3),
}
