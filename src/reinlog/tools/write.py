"""The `Write` and `Edit` tools."""

import os
import stat
import threading
from contextlib import suppress
from functools import partial

import stringzilla

from reinlog.errors import ToolError
from reinlog.events import Json
from reinlog.journal import DEFAULT_FOLDER
from reinlog.policy.workspace import Workspace
from reinlog.text import normalized
from reinlog.tools.context import AnyContext
from reinlog.tools.definition import Assessment, Tool

_MAX_EDIT_BYTES = 64 << 20
_EDITING = threading.Lock()  # or of two sessions that edit one file, one would lose its change


class _WorkspaceTool(Tool[..., str]):
    def assess(self, arguments: Json) -> Assessment:
        return Assessment("once", local=True)


@partial(_WorkspaceTool, name="Write")
def write(context: AnyContext, file_path: str, content: str) -> str:
    """Create or replace a file.

    Args:
        file_path: Relative to the workspace.
    """
    with _EDITING:
        _replace(context.workspace, file_path, data := content.encode())
    return f"Wrote {len(data)} bytes to {file_path}."


@partial(_WorkspaceTool, name="Edit")
def edit(context: AnyContext, file_path: str, old_string: str, new_string: str, replace_all: bool = False) -> str:
    """Replace exact text in a file.

    Args:
        file_path: Relative to the workspace.
        old_string: It must occur exactly once, unless replace_all is set.
    """
    if not old_string or old_string == new_string:
        raise ToolError("old_string must not be empty, nor the same as new_string.")
    with _EDITING:
        with context.workspace.open(file_path) as file:
            data = file.read(_MAX_EDIT_BYTES + 1)
        if len(data) > _MAX_EDIT_BYTES:
            raise ToolError(f"{file_path} is larger than {_MAX_EDIT_BYTES >> 20} MB.")
        old, new = _as_in_file(data, old_string, new_string)
        if (count := stringzilla.count(data, old)) == 0:
            raise ToolError(f"old_string is not in {file_path}. Read the file, and copy the text without line numbers.")
        if count > 1 and not replace_all:
            raise ToolError(f"old_string is in {file_path} {count} times. Include more around it, or set replace_all.")
        if len(data) + count * (len(new) - len(old)) > 2 * _MAX_EDIT_BYTES:
            raise ToolError(f"{file_path} would be larger than {_MAX_EDIT_BYTES >> 19} MB.")
        _replace(context.workspace, file_path, data.replace(old, new, count))
    return f"Replaced {count} occurrence{'s' * (count > 1)} in {file_path}."


def _as_in_file(data: bytes, old: str, new: str) -> tuple[bytes, bytes]:
    """Both texts with the file's own line ends and accents, which `Read` does not show."""
    endings = ["\r\n", "\n"] if stringzilla.contains(data, b"\r\n") else ["\n"]
    for ending in endings:
        for form in (None, "NFC", "NFD"):
            texts = (text if form is None else normalized(form, text) for text in (old, new))
            spelt_old, spelt_new = (text.replace("\r\n", "\n").replace("\n", ending).encode() for text in texts)
            if stringzilla.contains(data, spelt_old):
                return spelt_old, spelt_new
    return old.encode(), new.encode()


def _replace(workspace: Workspace, path: str, data: bytes) -> None:
    """Atomically: a reader, or a crash, finds the old file or the new one."""
    real, draft = workspace.resolve_for_writing(path), f"{DEFAULT_FOLDER}-{os.urandom(6).hex()}"
    try:
        before = real.stat() if real.exists() else None
        if before and not stat.S_ISREG(before.st_mode):
            raise ToolError(f"{path} is not a regular file.")
        if before and not before.st_mode & 0o222:
            raise ToolError(f"{path} is read-only.")
        with workspace.folder_of(real, create=True) as folder:
            descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if before else 0o666, dir_fd=folder)
            try:
                with open(descriptor, "wb") as file:
                    file.write(data)
                    file.flush()
                    if before:
                        with suppress(PermissionError):
                            os.fchown(descriptor, before.st_uid, before.st_gid)
                        os.fchmod(descriptor, before.st_mode & 0o777)
                    os.fsync(descriptor)
                os.replace(draft, real.name, src_dir_fd=folder, dst_dir_fd=folder)
            except OSError:
                os.unlink(draft, dir_fd=folder)
                raise
    except OSError as error:
        raise ToolError(f"Cannot write {path}: {error.strerror}. It is unchanged.") from None
