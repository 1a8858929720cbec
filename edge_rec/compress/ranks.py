"""How many singular values each layer keeps."""

import math
from fractions import Fraction

from edge_rec.core.errors import UserError

Shapes = dict[str, tuple[int, int]]


def parameters(shapes: Shapes, ranks: dict[str, int]) -> int:
    return sum(ranks[name] * (m + n) for name, (m, n) in shapes.items())


def choose_ranks(shapes: Shapes, keep: float, multiple: int) -> dict[str, int]:
    """Ranks whose factors hold at most `keep` of the layers' parameters.

    With `multiple` 1 this is the paper's r = ⌊keep·m·n/(m+n)⌋. Otherwise each rank is rounded
    down to a multiple, and what that frees goes to the layers that lost the largest share.
    """
    share = Fraction(str(keep))  # Exact: in floats, 0.29 · 100 falls just short of 29.
    dense = sum(m * n for m, n in shapes.values())
    budget = share * dense
    ideal = {name: share * m * n / (m + n) for name, (m, n) in shapes.items()}
    ranks = {name: max(1, r // multiple) * multiple for name, r in ideal.items()}

    smallest = parameters(shapes, dict.fromkeys(shapes, multiple))
    if smallest > budget:
        least = math.ceil(1000 * smallest / dense) / 1000
        other = ", or a smaller --rank-multiple" if multiple > 1 else ""
        raise UserError(
            f"--keep {keep} cannot be met: with every rank at {multiple}, this model still keeps "
            f"{least} of its layers' parameters. Use a larger --keep{other}."
        )
    if multiple > (narrowest := min(min(shape) for shape in shapes.values())):
        raise UserError(
            f"A layer is only {narrowest} wide, so it has no rank of {multiple}. "
            "Use a smaller --rank-multiple."
        )

    def generosity(name: str) -> Fraction:
        return ranks[name] / ideal[name]

    while parameters(shapes, ranks) > budget:
        ranks[max((name for name in ranks if ranks[name] > multiple), key=generosity)] -= multiple
    if multiple > 1:
        for name in sorted(ranks, key=generosity):
            raised = ranks | {name: ranks[name] + multiple}
            fits = raised[name] <= min(shapes[name]) and parameters(shapes, raised) <= budget
            if fits and generosity(name) < 1:
                ranks = raised
    return ranks
