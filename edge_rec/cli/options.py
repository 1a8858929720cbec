"""Arguments and flags that several commands share."""

import functools
import inspect
import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from edge_rec.data.split import Split
from edge_rec.prompts.spec import ItemFormat, PromptOptions
from edge_rec.runtime.options import EngineName


def _positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise BadParameter(f"{value:g} is not a positive number.")
    return value


def with_newlines(text: str | None) -> str | None:
    """A shell passes \\n as two characters."""
    return text and text.replace("\\n", "\n")


CheckpointName = Annotated[
    str, Argument(metavar="CHECKPOINT", help="A folder, or a name on Hugging Face.")
]
_DATA = "A dataset's folder, or its name: instruments, games, arts, shop, or one in $EDGE_REC_DATA."
Data = Annotated[str, Option(help=_DATA)]
DataArgument = Annotated[str, Argument(metavar="DATA", help=_DATA)]
Json = Annotated[bool, Option("--json", help="Print one JSON object, and nothing else.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="Seeds whatever is drawn at random.")]
Users = Annotated[int | None, Option(min=1, help="Use a seeded sample of this many users.")]
SplitName = Annotated[Split, Option(help="The target: the last item, or the one before it.")]
ExcludeSeen = Annotated[
    bool, Option("--exclude-seen", help="Never recommend an item that is in the history.")
]
Beams = Annotated[int, Option(min=1, help="How many prefixes the search keeps.")]
Engine = Annotated[
    EngineName | None,
    Option(help="What runs the model.", show_default="llama, or ggml for factors"),
]
Threads = Annotated[
    int | None, Option(min=1, max=512, help="CPU threads.", show_default="one for each core")
]
_SPEED = "Throughput (latencies are then not single-request figures)"
Workers = Annotated[
    int | None,
    Option(min=1, max=512, help="Processes that share the users.", rich_help_panel=_SPEED),
]
Batch = Annotated[
    int, Option(min=1, max=64, help="Users in each pass of the model.", rich_help_panel=_SPEED)
]
Scheduler = Annotated[
    str | None,
    Option(metavar="ADDRESS", help="Spread the users over a Dask cluster.", rich_help_panel=_SPEED),
]


def minutes_flag(help: str) -> Any:
    return Option(callback=_positive, help=help)


_PANEL = "Prompt (a model that has its own refuses another)"
Index = Annotated[
    Path | None, Option(help="Semantic codes to use in place of DATA's.", rich_help_panel=_PANEL)
]


def _text_flag(help: str) -> Any:
    return Annotated[str | None, Option(help=help, callback=with_newlines, rich_help_panel=_PANEL)]


def _count_flag(help: str) -> Any:
    return Annotated[int | None, Option(min=1, help=help, rich_help_panel=_PANEL)]


_SPEC_FLAGS = {
    "item_format": Annotated[
        ItemFormat | None, Option(help="How an item is written.", rich_help_panel=_PANEL)
    ],
    "template": _text_flag("The prompt, with {history} where the items go. \\n is a new line."),
    "separator": _text_flag("What stands between the items of a history."),
    "terminator": _text_flag("What ends an answer."),
    "history": _count_flag("The most items that a prompt holds."),
    "descriptions": Annotated[
        bool | None,
        Option("--descriptions", help="Show descriptions in the history.", rich_help_panel=_PANEL),
    ],
    "item_tokens": _count_flag("Cut each item of a history to this many tokens."),
    "prompt_tokens": _count_flag("Drop the oldest items until a prompt has at most this many."),
}


Command = Callable[..., None]


def gathering(parameter: str, kind: type, flags: dict[str, Any]) -> Callable[[Command], Command]:
    """A decorator that shows a command's dataclass parameter as the flags that make one up."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gathered(**values: Any) -> None:
            made = kind(**{name: values.pop(name) for name in flags})
            command(**{parameter: made}, **values)

        own = inspect.signature(command).parameters.values()
        parameters = [p for p in own if p.name != parameter] + [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=getattr(kind, name),
                annotation=annotation,
            )
            for name, annotation in flags.items()
        ]
        gathered.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        gathered.__annotations__ = {p.name: p.annotation for p in parameters}
        return gathered

    return decorate


with_spec_flags = gathering("request", PromptOptions, _SPEC_FLAGS)
