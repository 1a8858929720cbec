"""Which compressed version of an LLM recommender should ship on a small computer?

The `edge-rec` command and the files it writes are the public interface. The subpackages are
internal, and may change between releases.
"""

__version__ = "0.1.0"
