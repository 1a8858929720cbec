"""The choices that decide what an evaluation's figures mean."""

from pydantic import Field

from edge_rec.core.settings import Settings
from edge_rec.data.split import Split
from edge_rec.runtime.options import LIST_TOKENS, Search, Serving


class Protocol(Settings):
    split: Split = "test"
    users: int | None = Field(default=None, ge=1)
    seed: int = Field(default=0, ge=0)
    exclude_seen: bool = False
    search: Search = "beam"
    beams: int = Field(default=Serving.beams, ge=1)
    list_template: str | None = None
    list_tokens: int = Field(default=LIST_TOKENS, ge=1)
