"""Which compressed version of an LLM recommender should ship on a small computer?

The `edge-rec` command, the files it writes and the names below and in `edge_rec.api` are the public
interface. The subpackages are internal, and may change between releases.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from edge_rec.core.errors import UserError

if TYPE_CHECKING:
    from edge_rec.runtime.recommender import Recommendations, Recommender
    from edge_rec.runtime.search.searcher import Recommendation

__all__ = ["Recommendation", "Recommendations", "Recommender", "UserError"]
__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    """Loads the runtime on first use, so that `edge-rec --help` does not wait for it."""
    if name not in __all__:
        raise AttributeError(f"module 'edge_rec' has no attribute {name!r}")
    return getattr(import_module("edge_rec.runtime.recommender"), name)
