"""Tables and progress. Text from DICOM is never taken as markup or as an escape sequence."""

import functools
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import rich.box
import rich.progress
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from dicomnode.pipelines.settings import Progress


def printable(words: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in words)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*(Column(Text(name), overflow="fold") for name in columns), box=rich.box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(_cell(value)) for value in row))
    console = Console()
    (console if console.is_terminal else Console(width=1000)).print(table)


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print(f"Note: {printable(note)}")


def _cell(value: object) -> str:
    return "unknown" if value is None else f"{value:.2f}" if isinstance(value, float) else printable(str(value))


@contextmanager
def progress_bar(logged: bool = False) -> Iterator[Progress]:
    """Without a terminal: nothing or, for long work that is `logged`, a line whenever the doing changes."""
    console = Console(stderr=True)
    if logged and not console.is_terminal:
        say = functools.lru_cache(maxsize=1)(console.out)
        yield lambda doing, share: say(doing)
        return
    columns = (
        rich.progress.TextColumn("{task.description}"),
        rich.progress.BarColumn(),
        rich.progress.TimeElapsedColumn(),
    )
    with rich.progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Reading", total=1.0)
        yield lambda doing, share: bar.update(task, description=doing, completed=share)
