"""edge-rec demo"""

from pathlib import Path
from typing import Annotated

from rich.console import Group
from typer import Option

from edge_rec.cli.options import Json
from edge_rec.cli.tables import items_view, runs_view
from edge_rec.cli.terminal import plain, show


def command(
    out: Annotated[Path, Option(help="The folder for all that is built.")] = Path("out/demo"),
    json: Json = False,
) -> None:
    """Run a whole study, offline, on a small synthetic store."""
    from edge_rec.study.demonstration import run_demo

    result = run_demo(out)
    example = result["example"]
    bought = [plain(f"  {item['id']:>4}  {item['title']}") for item in example["history"]]
    story = [
        plain(f"\nCustomer {example['user']} of the synthetic shop bought, oldest first:", "bold"),
        *bought,
        plain(f"\n{example['file']} recommends:", "bold"),
        items_view(example["items"], example["target"]),
    ]
    show(
        result, json, lambda width: Group(runs_view(result["runs"], result["notes"], width), *story)
    )
