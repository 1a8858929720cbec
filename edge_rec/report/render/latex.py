"""A comparison as a table for a paper."""

import re
from operator import add

from edge_rec.core.errors import UserError
from edge_rec.evaluation.metrics import primary_of
from edge_rec.report.records import Row
from edge_rec.report.render.table import Column, Table

_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # After a row's closing \\, either would be read as part of that command.
    "[": "{[}",
    "*": "{*}",
    "Δ": r"$\Delta$",
    "±": r"$\pm$",
    "–": "--",
    "⏎": "/",
    "°": r"$^\circ$",
    "×": r"$\times$",
    "\n": " ",
}
_MARKS = {-1: r"$^\dagger$", 0: "", 1: r"$^\ddagger$"}


def as_latex(rows: list[Row], table: Table, label: str) -> str:
    if not re.fullmatch(r"[\w:.-]+", label, re.ASCII):
        raise UserError(f"--label takes letters, digits and : . - _, not {label!r}.")
    metric = str(primary_of(rows[0]["protocol"]))
    marks = [_MARKS[_significance(row)] for row in rows] + [""] * (len(table.names) - len(rows))
    marked = metric if metric in table.headings else "retained"
    columns = [
        [*map(add, _cells(column), marks)] if column.heading == marked else _cells(column)
        for column in table.columns
    ]
    headings = [*map(_escaped, ["Model", *table.headings])]
    cells = [headings, *zip(map(_escaped, table.names), *columns, strict=True)]
    heading, *body = (" & ".join(row) + r" \\" for row in cells)
    caption = f"{_escaped(table.title)}. The best is in bold."
    if any(marks) and marked in table.headings:
        caption += (
            rf" $\dagger$ ($\ddagger$): {_escaped(metric)} is significantly lower (higher) "
            r"than in the first row (paired, 95\%)."
        )
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}.",
        *(f"% {_escaped(note)}" for note in (table.legend, *table.notes) if note),
        *(r"\begin{table*}", r"\centering", rf"\caption{{{caption}}}", rf"\label{{{label}}}"),
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'r' * len(table.columns)}}}",
        *(r"\toprule", heading, r"\midrule", *body, r"\bottomrule"),
        *(r"\end{tabular}}", r"\end{table*}"),
    ]
    return "\n".join(lines) + "\n"


def _significance(row: Row) -> int:
    low, high = row.get("delta_ci", (0, 0))
    return (low > 0) - (high < 0)


def _cells(column: Column) -> list[str]:
    """Return a column's cells, with the best one and any that read the same in bold."""
    merits = zip(column.merits, column.cells, strict=False)
    ranked = [(merit, cell) for merit, cell in merits if merit is not None]
    best = max(ranked)[1] if len(ranked) > 1 else None
    return [
        rf"\textbf{{{_escaped(cell)}}}" if cell == best else _escaped(cell) for cell in column.cells
    ]


def _escaped(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in text)
