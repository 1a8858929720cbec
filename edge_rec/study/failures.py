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
    reference: str
    """The first row. No other may take its place, so its failure ends the study."""
    causes: dict[str, str] = field(default_factory=dict)
    """By row."""

    @contextmanager
    def of(self, row: str) -> Iterator[None]:
        """Any other exception is a fault of edge-rec's, and goes on with its traceback."""
        try:
            yield
        except (UserError, MemoryError) as error:
            cause = " ".join(str(error).split()) or "Out of memory."
            if os.strerror(errno.ENOSPC) in cause:  # A full disk would fail every row.
                raise
            if row == self.reference:
                raise UserError(
                    f"The first variant, {row}, failed: {cause}\n"
                    "It is the reference for all rows. Fix it, or put another variant first."
                ) from error
            self.causes[row] = cause
            log.warning("%s failed: %s", row, cause)
