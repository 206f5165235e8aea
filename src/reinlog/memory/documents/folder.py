"""Bringing memory in step with files and folders."""

import asyncio
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple

from reinlog.budget.meter import Meter
from reinlog.errors import ConfigError
from reinlog.events import Json, encode
from reinlog.memory.documents.formats import READERS
from reinlog.memory.drafts import digest_of, draft_all
from reinlog.memory.engine import Engine
from reinlog.memory.shelf import Draft, Space
from reinlog.policy.workspace import has_private_name
from reinlog.text import composed

MAX_FILE_BYTES = 100 << 20
_PASSAGES_PER_WRITE = 96
_ORIGIN = "file:"
_KINDS = "Markdown, text, HTML, PDF, DOCX, CSV or JSON"


@dataclass
class Added:
    """Files, by their sources."""

    added: list[str] = field(default_factory=list)  # new or changed
    unchanged: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)  # no longer in their folder
    skipped: list[str] = field(default_factory=list)  # of another kind
    failed: dict[str, str] = field(default_factory=dict)  # with the reason; what memory had of them stays
    passages: int = 0


class _File(NamedTuple):
    path: Path
    source: str  # as it is cited
    origin: str  # the same from any working folder, and when a project moves with its store


def _origin(path: Path, engine: Engine) -> str:
    return _ORIGIN + composed(os.path.relpath(path, engine.shelf.folder))


def _files(given: Path, engine: Engine, report: Added) -> Iterator[_File]:
    top = Path(os.path.realpath(given))

    def entry(path: Path) -> _File:
        return _File(path, composed(os.path.relpath(path, top.parent)), _origin(path, engine))

    def note(error: OSError) -> None:
        report.failed[entry(Path(error.filename)).source] = str(error.strerror)

    if not top.is_dir():
        yield entry(top)
        return
    for parent, folders, names in os.walk(top, onerror=note):
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "node_modules")
        # "~$" marks Word's lock files.
        for file in (entry(Path(parent, name)) for name in sorted(names) if not name.startswith((".", "~$"))):
            if file.path.suffix.lower() in READERS and not has_private_name(os.path.relpath(file.path.resolve(), top)):
                yield file
            else:
                report.skipped.append(file.source)


def _read(file: _File, metadata: Json, known: int | None) -> list[Draft] | None:
    """None if it has not changed."""
    if (read := READERS.get(file.path.suffix.lower())) is None or not file.path.is_file():
        raise ValueError(f"it is not a {_KINDS} file")
    if file.path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than {MAX_FILE_BYTES >> 20} MB. Split it")
    data = file.path.read_bytes()
    if (edition := int.from_bytes(blake2b(encode(metadata) + data, digest_size=8).digest(), signed=True)) == known:
        return None
    name, shared = f"{digest_of(file.origin) % (1 << 48):012x}", metadata | {"source": file.source}
    items = (
        {"id": f"{name}-{number}", "kind": "document", "text": text, "metadata": shared | place}
        for number, (text, place) in enumerate(read(data), 1)
    )
    return draft_all(list(items), file.origin, edition)


async def add_files(
    engine: Engine,
    space: Space,
    meter: Meter,
    paths: Sequence[str | os.PathLike[str]],
    metadata: Json,
    progress: Callable[[int, int], object] | None,
) -> Added:
    tops, report = [Path(path).expanduser() for path in paths], Added()
    if missing := [top for top in tops if not os.path.exists(top)]:
        raise ConfigError(f"There is no file or folder {missing[0]}.")
    files = await asyncio.to_thread(lambda: {file.origin: file for top in tops for file in _files(top, engine, report)})
    head = await engine.shelf.head(space)
    known = await engine.shelf.editions(head, _ORIGIN) if head else {}
    is_fully_listed = not report.failed
    # A file's old passages go in the transaction that brings its new ones.
    drafts: list[Draft] = []
    outdated: list[str] = []
    for done, file in enumerate(files.values(), 1):
        try:
            read = await asyncio.to_thread(_read, file, metadata, known.get(file.origin))
        except Exception as error:  # parsers of damaged files raise anything
            report.failed[file.source] = str(getattr(error, "strerror", None) or error or type(error).__name__)[:300]
        else:
            if read or (read is not None and file.origin in known):
                drafts += read or ()
                outdated.append(file.origin)
                report.added.append(file.source)
            elif read is None:
                report.unchanged.append(file.source)
            else:
                report.failed[file.source] = "it has no text"
        if outdated and (len(drafts) >= _PASSAGES_PER_WRITE or done == len(files)):
            await engine.write(space, drafts, meter, outdated)
            report.passages += len(drafts)
            drafts, outdated = [], []
        if progress:
            progress(done, len(files))
    gone = [(origin, source) for top in tops for origin, source in _gone(top, engine, known, files) if is_fully_listed]
    if gone:
        await engine.write(space, [], meter, [origin for origin, _ in gone])
        report.removed = [source for _, source in gone]
    return report


def _gone(given: Path, engine: Engine, known: dict[str, int], found: dict[str, _File]) -> Iterator[tuple[str, str]]:
    top = Path(os.path.realpath(given))
    for origin in sorted(known.keys() - found.keys()):
        path = Path(os.path.normpath(engine.shelf.folder / origin.removeprefix(_ORIGIN)))
        if path.is_relative_to(composed(str(top))) and not os.path.lexists(path):
            yield origin, os.path.relpath(path, composed(str(top.parent)))
