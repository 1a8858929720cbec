from pathlib import Path
from typing import Annotated

from rich.console import Group, RenderableType
from typer import Option

from edge_rec.cli.options import Json
from edge_rec.cli.study_progress import watcher
from edge_rec.cli.tables import comparison_view, items_view
from edge_rec.cli.terminal import plain, show


def command(
    out: Annotated[Path, Option(help="The output folder.")] = Path("out/demo"),
    json: Json = False,
) -> None:
    """Train, compress and compare on a small synthetic shop, offline."""
    from edge_rec.study.demonstration import demo_study, example_of
    from edge_rec.study.run import run_study

    comparison = run_study(demo_study(), out, watcher())
    example = example_of(comparison, out)
    bought = [plain(f"  {item['id']:>4}  {item['title']}") for item in example["history"]]
    story: list[RenderableType] = [
        plain(f"\nCustomer {example['user']} of the synthetic shop bought, oldest first:", "bold"),
        *bought,
        plain(f"\n{example['file']} recommends, leaving out what they have:", "bold"),
        items_view(example["items"], example["target"]),
    ]
    result = {**comparison.as_json(), "example": example}
    show(result, json, lambda width: Group(comparison_view(comparison, None, width), *story))
