"""The memory that `serve` needs beyond a process that only ranks.

It is added to each file's measured peak, so that a memory budget holds for the server.
"""

import subprocess
import sys
from contextlib import suppress

from edge_rec import __version__
from edge_rec.core.errors import UserError
from edge_rec.core.machine import version_of
from edge_rec.core.reading import digest
from edge_rec.core.writing import new_file
from edge_rec.data.downloads import cache_folder
from edge_rec.prompts.catalog import Catalog

_LIBRARIES = ("fastapi", "pydantic", "rich", "typer", "uvicorn")
_PROBE = """
import contextlib, edge_rec.evaluation.workers.process
from edge_rec.core.machine import peak_rss_bytes
before = peak_rss_bytes()
import edge_rec.cli.main, edge_rec.runtime.requests, rapidfuzz.process
with contextlib.suppress(ImportError):
    import edge_rec.runtime.server, uvloop
print(peak_rss_bytes() - before)
"""
_WHILE_RUNNING = 8 * 10**6
"""An allowance for the server's app, its threads and its connections."""
_BYTES_A_TITLE = 250
"""The index of titles takes this much for each, besides its text."""


def server_bytes(catalog: Catalog) -> int:
    index = sum(_BYTES_A_TITLE + len(title.encode()) for title in catalog.titles if title)
    return _bytes_of_libraries() + _WHILE_RUNNING + index


def _bytes_of_libraries() -> int:
    """Measure the command line's and the server's libraries, once for each installation."""
    key = digest([sys.executable, sys.version, __version__, *map(version_of, _LIBRARIES)])
    path = cache_folder("server-memory") / key
    with suppress(OSError, ValueError):
        return int(path.read_bytes())
    measured = subprocess.check_output([sys.executable, "-P", "-c", _PROBE])
    with suppress(OSError, UserError), new_file(path) as draft:
        draft.write_bytes(measured)
    return int(measured)
