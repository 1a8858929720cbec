"""A run's row in a comparison, joined with a fuller run of the same file where there is one."""

from dataclasses import dataclass
from typing import Any

from edge_rec.compress.methods import METHODS
from edge_rec.core.errors import UserError
from edge_rec.evaluate.metrics import PRIMARY
from edge_rec.evaluate.runs import Run
from edge_rec.report.overlap import coverage, list_agreement
from edge_rec.report.paired import FEWEST_DIFFERING, common_users, run_difference
from edge_rec.report.speeds import speed_against
from edge_rec.report.table import Row


@dataclass(frozen=True, eq=False)
class ComparedRun:
    run: Run
    """Where latency and memory come from."""
    fullest: Run
    """Where quality comes from: the run of the same recommender on the most users."""
    row: Row
    """As `compare --json` gives it."""

    @property
    def name(self) -> str:
        return self.run.name

    @property
    def shown(self) -> Row:
        """The row with the joined run's quality in place of its own."""
        return self.row | self.row.get("joined", {})

    @property
    def quality(self) -> float:
        return self.fullest.summary["metrics"][str(PRIMARY)]

    @property
    def is_file(self) -> bool:
        return self.row.get("file_bytes") is not None

    @property
    def is_timed(self) -> bool:
        """Whether it is a file whose latency is that of one request on a machine of its own."""
        return self.is_file and self.row.get("single_request", True)

    @property
    def compression(self) -> dict[str, Any] | None:
        return self.row.get("provenance", {}).get("compression")

    @property
    def is_factored(self) -> bool:
        merged = self.row.get("provenance", {}).get("merged")
        method = METHODS.get(self.compression["method"]) if self.compression else None
        return bool(method and method.makes_factors and not merged)

    @property
    def quant(self) -> str | None:
        return self.row.get("provenance", {}).get("quant")


def _recommender(run: Run) -> object:
    """All that decides a run's lists, but for the rounding of its machine and engine."""
    summary = run.summary
    search = {
        key: value for key, value in summary["protocol"].items() if key not in ("users", "seed")
    }
    return summary.get("model_sha256") and (summary["model_sha256"], summary.get("prompt"), search)


def _fullest(run: Run, runs: list[Run]) -> Run:
    alike = [
        other for other in runs if _recommender(run) and _recommender(other) == _recommender(run)
    ]
    return max([run, *alike], key=lambda other: len(other.lines))


def _against(reference: Run, run: Run, comparisons: int, margin: float) -> Row:
    if (found := run_difference(reference, run, comparisons)) is None:
        raise UserError(
            f"{reference.name} and {run.name} have no user in common. Use the same --seed."
        )
    return {
        "delta": found.mean,
        "delta_ci": [found.low, found.high],
        "judgement": found.judged(margin),
        "paired_users": found.users,
        "differing_users": found.differing,
        "too_few_users": found.differing < FEWEST_DIFFERING,
        **list_agreement(reference, run),
    }


def _peak(run: Run) -> int:
    """Of a timed run. Its own pass met more users, and counts if it served them in the same way."""
    assert run.timing
    figures, summary = run.timing["figures"], run.summary
    alike = summary["identity"]["batch"] == 1 and summary["machine"] == figures["machine"]
    return max(figures["conditions"]["peak_rss_bytes"], summary["peak_rss_bytes"] * alike)


def entries_of(runs: list[Run], margin: float) -> list[ComparedRun]:
    comparisons, reference = len(runs) - 1, _fullest(runs[0], runs)
    entries = []
    for run in runs:
        row = {"name": run.name, **run.summary, "coverage": coverage(run)}
        if run.timing:
            for part in ("prompt_ms", "search_ms"):  # They would be parts of another whole.
                row.pop(part, None)
            flags = [*dict.fromkeys(row["flags"] + run.timing["figures"]["flags"])]
            row |= run.timing["figures"] | {"peak_rss_bytes": _peak(run), "flags": flags}
        fullest = _fullest(run, runs)
        if run is not runs[0]:
            row |= _against(runs[0], run, comparisons, margin) | speed_against(runs[0], run)
        if fullest is not run or reference is not runs[0]:
            own = {
                key: fullest.summary.get(key) for key in ("users", "metrics", "mean_target_score")
            }
            row["joined"] = {"quality_from": fullest.name, **own, "coverage": coverage(fullest)}
            if run is not runs[0]:
                row["joined"] |= _against(reference, fullest, comparisons, margin)
        if fullest is not run and (shared := common_users(fullest, run)):
            row["agreement"] = {"users": len(shared), **list_agreement(fullest, run)}
        entries.append(ComparedRun(run, fullest, row))
    return entries
