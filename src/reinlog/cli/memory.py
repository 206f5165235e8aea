"""`reinlog memory`."""

import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import msgspec
from cyclopts import App, Parameter

from reinlog.cli.memory_flags import MemoryFlags, with_memory
from reinlog.cli.tables import print_table
from reinlog.cli.terminal import Exit, as_json, print_json, say
from reinlog.errors import ConfigError
from reinlog.memory import Hit, Memory
from reinlog.text import one_line

app = App(name="memory", help="Add to, search and forget long-term memory.")
Text = Annotated[str, Parameter(allow_leading_hyphen=True)]
Where = Annotated[str | None, Parameter(help='A filter on metadata, as JSON, such as {"lang": "vi"}.')]
AllUsers = Annotated[bool, Parameter(help="Every user's private memory, and shared knowledge too.")]


@contextmanager
def _progress(title: str) -> Iterator[Callable[..., object]]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total=None: bar.update(task, completed=done, total=total)


def _json(flag: str, text: str | None) -> Any:
    try:
        return None if text is None else msgspec.json.decode(text, type=dict)
    except (ValueError, RecursionError):
        raise ConfigError(f'{flag} takes a JSON object, such as {{"lang": "vi"}}.') from None


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _find(flags: MemoryFlags | None, json: bool, find: Callable[[Memory], Awaitable[list[Hit]]]) -> list[Hit]:
    """What is left to print for a person."""

    async def work(memory: Memory) -> list[Hit]:
        hits = await find(memory)
        if json:
            print_json([{**msgspec.structs.asdict(hit), "citation": hit.citation} for hit in hits])
        elif not hits:
            say(f"Nothing found in the namespace {memory.namespace!r}.")
        return [] if json else hits

    return with_memory(flags, work)


@app.command(sort_key=1)
def add(
    *paths: Path,
    text: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    replaces: str | None = None,
    metadata: str | None = None,
    flags: MemoryFlags | None = None,
) -> Exit:
    """Add files and folders, or one fact. Adding a folder again touches only what changed.

    Args:
        paths: Markdown, text, HTML, PDF, DOCX, CSV or JSON files, or folders of them.
        text: A fact.
        replaces: The id of the fact that --text makes outdated.
        metadata: A JSON object, for filters.
    """
    if bool(paths) == (text is not None) or (replaces and paths):
        raise ConfigError("Give files or folders, or else --text, perhaps with --replaces.")
    labels = _json("--metadata", metadata)
    if text is not None:
        say(with_memory(flags, lambda memory: memory.add(text, metadata=labels, replaces=replaces)))
        return Exit.SUCCESS
    with _progress("Adding") as progress:
        report = with_memory(flags, lambda memory: memory.add_files(*paths, metadata=labels, progress=progress))
    for source, reason in report.failed.items():
        say(f"Cannot read {source}: {reason.rstrip('.')}.", "red", to=sys.stderr)
    if report.skipped:
        say(
            f"Skipped {_count(len(report.skipped), 'file')} of other kinds: {one_line(', '.join(report.skipped), 200)}",
            to=sys.stderr,
        )
    others = "".join(
        f", {len(files):,} {name}" for name in ("unchanged", "removed", "failed") if (files := getattr(report, name))
    )
    say(f"Added {_count(len(report.added), 'file')} in {_count(report.passages, 'passage')}{others}.")
    return Exit.FAILED if report.failed else Exit.SUCCESS


@app.command(sort_key=2)
def search(
    query: Text,
    /,
    *,
    limit: int = 5,
    where: Where = None,
    relevant: bool = False,
    json: bool = False,
    flags: MemoryFlags | None = None,
) -> None:
    """Print the best items for a query.

    Args:
        query: In any language, with or without diacritics.
        limit: How many, 5 by default.
        relevant: Only what a run would recall.
        json: Print a JSON array.
    """
    condition = _json("--where", where)
    for hit in _find(flags, json, lambda memory: memory.search(query, limit, where=condition, only_relevant=relevant)):
        say(f"{hit.score:.2f}  {one_line(hit.citation, 200)}  [{hit.id}]", "bold")
        say(f"      {one_line(hit.text, 400)}")


@app.command(name="list", sort_key=3)
def list_items(
    *,
    source: str | None = None,
    where: Where = None,
    history: str | None = None,
    limit: int = 50,
    json: bool = False,
    flags: MemoryFlags | None = None,
) -> None:
    """List items in the order in which they were added.

    Args:
        source: Only this source, or the files in this folder.
        history: Every version of the item with this id.
        limit: How many, 50 by default; 0 for all.
        json: Print a JSON array.
    """

    async def work(memory: Memory) -> list[Hit]:
        if history:
            return await memory.history(history)
        hits: list[Hit] = []
        async for hit in memory.items(where=_json("--where", where), source=source):
            if len(hits) == limit > 0:
                say(f"These are the first {limit:,}. Use --limit 0 for all.", "dim", to=sys.stderr)
                break
            hits.append(hit)
        return hits

    rows = [
        (hit.id, "replaced" if hit.replaced_at else hit.kind, one_line(hit.citation, 50), one_line(hit.text, 70))
        for hit in _find(flags, json, work)
    ]
    if rows:
        print_table([("ID", "KIND", "SOURCE", "TEXT"), *rows], range(4))


@app.command(sort_key=4)
def forget(
    *ids: str,
    source: str | None = None,
    older_than: str | None = None,
    where: Where = None,
    everything: Annotated[bool, Parameter(name="--all")] = False,
    all_users: AllUsers = False,
    flags: MemoryFlags | None = None,
) -> Exit:
    """Delete items for good: by id, or those that meet all the conditions. Exits 1 if ids or a source match nothing.

    Args:
        ids: As search and list show them.
        source: This source, or the files in this folder.
        older_than: An age, such as 90d.
        everything: All shared knowledge, or with --user all of that user's memory.
    """
    condition = _json("--where", where)
    if bool(ids) + bool(source or older_than or condition) + everything != 1:
        raise ConfigError("Give ids; or --source, --older-than or --where; or --all.")

    async def work(memory: Memory) -> int:
        if everything:
            return await memory.clear(all_users=all_users)
        return await memory.delete(
            ids or None, source=source, older_than=older_than, where=condition, all_users=all_users
        )

    say(f"Deleted {_count(deleted := with_memory(flags, work), 'item')}.")
    if source and not deleted:
        say("Give the source as `reinlog memory list` shows it, with the same --namespace and --user.", to=sys.stderr)
    return Exit.FAILED if not deleted and (ids or source) else Exit.SUCCESS


@app.command(sort_key=5)
def export(*, all_users: AllUsers = False, flags: MemoryFlags | None = None) -> None:
    """Print every item with its history, one JSON object a line."""

    async def work(memory: Memory) -> None:
        async for item in memory.export(all_users=all_users):
            print(as_json(item))

    with_memory(flags, work)


@app.command(name="import", sort_key=6)
def import_items(
    source: str, /, *, collection: str | None = None, keep_vectors: bool = False, flags: MemoryFlags | None = None
) -> None:
    """Add the items of an export, or of a Chroma collection.

    Args:
        source: A file from `reinlog memory export`; or, with --collection, Chroma's URL or folder.
        collection: The Chroma collection.
        keep_vectors: Take Chroma's vectors, if this store's embedder is what made them. By default texts are embedded.
    """
    from reinlog.memory.importing import import_chroma, import_export

    if keep_vectors and not collection:
        raise ConfigError("--keep-vectors needs --collection.")
    with _progress("Importing") as progress:
        if collection:
            added, blank = with_memory(
                flags, lambda memory: import_chroma(memory, source, collection, keep_vectors, progress)
            )
        else:
            added, blank = with_memory(flags, lambda memory: import_export(memory, Path(source), progress)), 0
    say(f"Imported {_count(added, 'item')}" + f", and left out {blank:,} without text" * bool(blank) + ".")


@app.command(sort_key=7)
def reembed(*, flags: MemoryFlags | None = None) -> None:
    """Switch the whole store to another --embedder or --vectors. If it is interrupted, run it again."""
    with _progress("Embedding") as progress:
        done = with_memory(flags, lambda memory: memory.reembed(progress))
    say(f"Embedded {_count(done, 'item')}.")
