"""Files for the model to look at, checked and put in a form that providers accept."""

import io
import os
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from reinlog.errors import ConfigError
from reinlog.events import Media
from reinlog.text import well_formed

MAX_FILE_BYTES = 64 << 20


class Attachment(NamedTuple):
    """An image, a PDF or a text file held in memory. Attach it to a prompt, or return it from a tool."""

    data: bytes
    name: str = "attachment"


Attachable = str | os.PathLike[str] | bytes | Attachment
Prepared = str | tuple[Media, bytes]


def is_url(source: Attachable) -> bool:
    return isinstance(source, str) and source.startswith(("http://", "https://"))


def prepare(source: Attachable) -> list[Prepared]:
    """Text, or media with its bytes. This blocks, and raises ConfigError for what no provider would take."""
    if isinstance(source, str) and is_url(source):
        path = urlsplit(source).path
        media_type = "application/pdf" if path.lower().endswith(".pdf") else "image/*"
        return [(Media(os.path.basename(path), media_type, url=source), b"")]
    data, name = (
        source if isinstance(source, Attachment) else Attachment(source) if isinstance(source, bytes) else _read(source)
    )
    name = well_formed(name)
    if not data or len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"{name} is {f'larger than {MAX_FILE_BYTES >> 20} MB' if data else 'empty'}.")
    if data[:1024].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"%PDF-"):
        from reinlog.tools.pdfs import prepare_pdf

        return [prepare_pdf(data, name)]
    from reinlog.tools.images import prepare_images

    return list(prepare_images(data, name)) or [_text(data, name)]


def _read(path: str | os.PathLike[str]) -> Attachment:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return Attachment(file.read(MAX_FILE_BYTES + 1), Path(path).name)
    except OSError as error:
        raise ConfigError(f"Cannot read the attachment {path}: {error.strerror}.") from None


def _text(data: bytes, name: str) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read().rstrip()
        if "\0" in text or name.lower().endswith((".pdf", ".png", ".jpg", ".jpeg")):
            raise ValueError
    except ValueError:
        raise ConfigError(
            f"{name} is not an image (PNG, JPEG, GIF, WebP, TIFF, BMP, AVIF), a PDF or UTF-8 text."
        ) from None
    return f"<file name={name!r}>\n{text}\n</file>"
