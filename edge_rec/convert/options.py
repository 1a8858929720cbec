"""What a conversion is asked to do. Importing this imports nothing heavy."""

from typing import Literal

Quant = Literal["f32", "f16", "q8_0", "q4_0", "q4_k_m"]
