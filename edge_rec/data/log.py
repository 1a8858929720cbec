"""A log is held in memory as arrays of numbers."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Log:
    """`users` and `items` index the lists of ids. Rows with equal times are in their true order."""

    user_ids: list[str]
    item_ids: list[str]
    users: Ints
    items: Ints
    times: tuple[Ints, Ints] | None
    """Rows sort by these two keys. For dates they are seconds since 1970, and nanoseconds."""
    are_dates: bool
    titles: dict[str, str]
    orders: Ints | None = None
    """Each row has its order's number, or -1. It is read only if orders are to be held out."""

    def in_time_order(self) -> Ints:
        """Return the rows' indices by user, then by time, then as in the log."""
        return np.lexsort((*(key for key in reversed(self.times or ()) if key.any()), self.users))

    def time_span(self) -> list[str] | None:
        """Return the first and last time. Dates are in ISO 8601, and in UTC if they had a zone."""
        if not self.times:
            return None
        ends = (int(self.times[0].min()), int(self.times[0].max()))
        return [str(np.datetime64(end, "s") if self.are_dates else end) for end in ends]
