"""A log in memory, as arrays of numbers."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Log:
    """Rows with equal times are in their true order. Users and items are places in their ids."""

    user_ids: list[str]
    item_ids: list[str]
    users: Ints
    items: Ints
    times: tuple[Ints, Ints] | None
    """Two sort keys: for dates, the seconds since 1970 and the nanoseconds."""
    are_dates: bool
    titles: dict[str, str]
    orders: Ints | None = None
    """A number for each row's order, or -1. It is read only if orders are to be held out."""

    def time_span(self) -> list[str] | None:
        """The first and the last time. Dates are in ISO 8601, and in UTC if they named a zone."""
        if not self.times:
            return None
        ends = (int(self.times[0].min()), int(self.times[0].max()))
        return [str(np.datetime64(end, "s") if self.are_dates else end) for end in ends]
