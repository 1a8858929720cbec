"""Where training runs. Importing this imports nothing heavy."""

from typing import Literal

Device = Literal["cpu", "mps", "cuda"]
