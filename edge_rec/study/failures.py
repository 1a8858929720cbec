"""A variant that fails becomes a failed row, and the others go on."""

import errno
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from edge_rec.core.errors import UserError

log = logging.getLogger(__name__)


@dataclass
class Failures:
    causes: dict[str, str] = field(default_factory=dict)
    """By row."""

    @contextmanager
    def of(self, row: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # A full disk is no variant's fault, and would fail them all.
            if isinstance(error, OSError) or os.strerror(errno.ENOSPC) in str(error):
                raise
            cause = str(error) if isinstance(error, UserError) else repr(error)
            self.causes[row] = " ".join(cause.split())
            log.warning("%s failed: %s", row, self.causes[row])

    def as_error(self) -> UserError:
        """For when no variant is left."""
        row, cause = next(iter(self.causes.items()))
        return UserError(f"Every variant failed. {row}: {cause}")
