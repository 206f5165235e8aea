"""Bringing memory in step with files and folders."""

import asyncio
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from reinlog.errors import ConfigError
from reinlog.events import Json
from reinlog.memory.documents.formats import READERS
from reinlog.memory.documents.reading import Reader
from reinlog.memory.drafts import Drafter, digest_of
from reinlog.memory.shelf import Batch, Draft, Shelf, Space
from reinlog.memory.shelf.values import EDITION_DIGITS
from reinlog.memory.writing import Writer
from reinlog.policy.workspace import has_private_name
from reinlog.text import composed

MAX_FILE_BYTES = 100 << 20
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
    path: str
    source: str  # as it is cited
    origin: str  # relative to the store's folder, so the same when a project moves with its store

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.path)[1].lower()


def _entry(path: str, top: str, home: Path) -> _File:
    source = os.path.relpath(path, os.path.dirname(top))
    return _File(path, composed(source), _ORIGIN + composed(os.path.relpath(path, home)))


def _files(top: str, home: Path, report: Added) -> Iterator[_File]:
    def note(error: OSError) -> None:
        report.failed[_entry(error.filename, top, home).source] = str(error.strerror)

    if not os.path.isdir(top):
        yield _entry(top, top, home)
        return
    for parent, folders, names in os.walk(top, onerror=note):
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "node_modules")
        # "~$" marks Word's lock files.
        for name in sorted(name for name in names if not name.startswith((".", "~$"))):
            file = _entry(path := os.path.join(parent, name), top, home)
            target = os.path.realpath(path) if os.path.islink(path) else path
            if file.suffix in READERS and not has_private_name(os.path.relpath(target, top)):
                yield file
            else:
                report.skipped.append(file.source)


def _gone(tops: Sequence[str], home: Path, unseen: set[str]) -> Iterator[_File]:
    folders = {composed(top) for top in tops}
    for origin in sorted(unseen):
        path = os.path.normpath(home / origin.removeprefix(_ORIGIN))
        top = next((str(above) for above in Path(composed(path)).parents if str(above) in folders), None)
        if top and not os.path.lexists(path):
            yield _entry(composed(path), top, home)._replace(origin=origin)


class _Intake:
    """Files as batches. Its methods block.

    A file's old passages go in the transaction that brings the last of its new ones, and only the passages of that
    transaction record the edition. So a large file that was interrupted has lost nothing, and is taken up again.
    """

    def __init__(self, space: Space, known: Mapping[str, int | None], metadata: Json, report: Added) -> None:
        self._space, self._known, self._metadata, self._report = space, known, metadata, report
        self._labels = Drafter().draft({"text": "-", "metadata": metadata}, "Each file").metadata.encode()
        self.reader, self.done = Reader(), 0

    def batches(self, files: Sequence[_File], size: int) -> Iterator[Batch]:
        drafts: list[Draft] = []
        editions: dict[str, str] = {}
        for file in takewhile(lambda _: not self.reader.is_closed, files):
            try:
                for some, name in self._drafts(file, size):
                    drafts += some
                    editions |= {file.origin: name} if name else {}
                    if len(drafts) >= size:
                        yield Batch(self._space.namespace, {self._space.owner: drafts}, editions)
                        drafts, editions = [], {}
            except (OSError, ValueError) as error:
                self._report.failed[file.source] = str(getattr(error, "strerror", None) or error)
            self.done += 1
        if editions:
            yield Batch(self._space.namespace, {self._space.owner: drafts}, editions)

    def _drafts(self, file: _File, size: int) -> Iterator[tuple[list[Draft], str]]:
        """The last ones come with what all their ids start with."""
        data = _content(file)
        (hashed := blake2b(self._labels, digest_size=8)).update(data)
        if (edition := int.from_bytes(hashed.digest(), signed=True)) == self._known.get(file.origin):
            self._report.unchanged.append(file.source)
            return
        name = f"{digest_of(f'{file.origin} {edition}') % 16**EDITION_DIGITS:0{EDITION_DIGITS}x}"
        drafter, shared, number = Drafter(file.origin), self._metadata | {"source": file.source}, 0
        drafts: list[Draft] = []
        for number, (text, place) in enumerate(self.reader.read(file.suffix, data), 1):
            if len(drafts) == size:
                yield drafts, ""
                drafts = []
            item = {"id": f"{name}-{number}", "kind": "document", "text": text, "metadata": shared | place}
            drafts.append(drafter.draft(item, f"passage {number}", "The file was not finished."))
        if not number and file.origin not in self._known:
            raise ValueError("it has no text")
        for draft in drafts:
            draft.edition = edition
        self._report.added.append(file.source)
        self._report.passages += number
        yield drafts, name


def _content(file: _File) -> bytes:
    if file.suffix not in READERS or not os.path.isfile(file.path):
        raise ValueError(f"it is not a {_KINDS} file")
    if os.path.getsize(file.path) > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than {MAX_FILE_BYTES >> 20} MB. Split it")
    with open(file.path, "rb") as opened:
        return opened.read()


async def add_files(
    shelf: Shelf,
    writer: Writer,
    space: Space,
    paths: Sequence[str | os.PathLike[str]],
    metadata: Json,
    progress: Callable[[int, int], object] | None,
) -> Added:
    if missing := [path for path in paths if not os.path.exists(os.path.expanduser(path))]:
        raise ConfigError(f"There is no file or folder {missing[0]}.")
    tops, home, report = [os.path.realpath(os.path.expanduser(path)) for path in paths], shelf.folder, Added()
    files = await asyncio.to_thread(lambda: {file.origin: file for top in tops for file in _files(top, home, report)})
    head = await shelf.head(space)
    known = await shelf.editions(head, _ORIGIN) if head else {}
    unseen = set() if report.failed else known.keys() - files.keys()  # a folder that cannot be listed may hold them
    intake = _Intake(space, known, metadata, report)
    batches = intake.batches(list(files.values()), await writer.batch_size())
    with closing(intake.reader):
        batch = await asyncio.to_thread(next, batches, None)
        while batch:
            if progress:
                progress(intake.done, len(files))
            batch, _ = await asyncio.gather(asyncio.to_thread(next, batches, None), writer.write(batch))
    if gone := await asyncio.to_thread(lambda: list(_gone(tops, home, unseen))):
        await writer.write(Batch(space.namespace, {space.owner: []}, {file.origin: "" for file in gone}))
        report.removed = [file.source for file in gone]
    await writer.finish()
    if progress:
        progress(len(files), len(files))
    return report
