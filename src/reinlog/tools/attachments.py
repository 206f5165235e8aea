"""Files for the model to look at, checked and put in a form that providers accept."""

import io
import logging
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

from reinlog.errors import ConfigError
from reinlog.events import Media
from reinlog.text import well_formed

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_FILE_BYTES = 64 << 20
_MAX_PDF_BYTES = 23 << 20  # a request holds 32 MB, and base64 adds a third
_MAX_IMAGE_BYTES = 3_700_000  # 5 MB in base64
_MAX_EDGE = 2000  # what Claude accepts once a request holds many images
_MAX_PIXELS = 120_000_000
_MAX_PAGES = 600
_SENDABLE = {"PNG": "image/png", "JPEG": "image/jpeg", "GIF": "image/gif", "WEBP": "image/webp"}
_ORIENTATION = 0x0112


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
        return [_pdf(data, name)]
    return list(_images(data, name)) or [_text(data, name)]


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


def _pdf(data: bytes, name: str) -> tuple[Media, bytes]:
    import pypdf

    logging.getLogger("pypdf").addHandler(_QUIET)
    if len(data) > _MAX_PDF_BYTES:
        raise ConfigError(f"{name} is larger than {_MAX_PDF_BYTES >> 20} MB, the most that a request holds. Split it.")
    try:
        reader = pypdf.PdfReader(io.BytesIO(data))
        if not 0 < (pages := len(reader.pages)) <= _MAX_PAGES:
            raise ValueError(f"it has {pages} pages, and a request holds 1 to {_MAX_PAGES}")
        text_bytes = sum(len(well_formed(page.extract_text()).encode()) for page in reader.pages)
        if reader.is_encrypted:  # it opened without a password, but providers refuse any encryption
            pypdf.PdfWriter(clone_from=reader).write(plain := io.BytesIO())
            data = plain.getvalue()
    except pypdf.errors.FileNotDecryptedError:
        raise ConfigError(f"{name} needs a password. Save a copy without one.") from None
    except Exception as error:
        raise ConfigError(f"{name} is not a usable PDF: {error}.") from None
    return Media(name, "application/pdf", pages=pages, text_bytes=text_bytes), data


_QUIET = logging.NullHandler()


def _images(data: bytes, name: str) -> Iterator[tuple[Media, bytes]]:
    from PIL import Image, UnidentifiedImageError

    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data), formats=[*_SENDABLE, "TIFF", "BMP", "AVIF"])
        pages = getattr(image, "n_frames", 1) if image.format == "TIFF" else 1  # a scanner saves its pages so
        for page in range(pages):
            image.seek(page)
            if image.width * image.height > _MAX_PIXELS or pages > 100:
                raise ValueError(f"it has over {_MAX_PIXELS // 10**6} megapixels or 100 pages")
            image.draft(None, (_MAX_EDGE, _MAX_EDGE))
            image.load()
            yield _fit(image, data, f"{name} page {page + 1}" if pages > 1 else name)
    except UnidentifiedImageError:
        return
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        if not data.startswith(b"BM") or b"\0" in data[:64]:  # else it is text that starts like a bitmap
            raise ConfigError(f"{name} is not a usable image: {error}.") from None


def _fit(image: "Image", data: bytes, name: str) -> tuple[Media, bytes]:
    """The file as it is, or else upright and small enough: a photo from a phone is neither."""
    from PIL import Image, ImageOps

    media_type = _SENDABLE.get(image.format or "")
    is_upright = image.getexif().get(_ORIENTATION, 1) == 1
    was_drafted = image.format == "JPEG" and getattr(image, "decoderconfig", (1,))[:1] not in ((), (1,))
    fits = max(image.size) <= _MAX_EDGE and len(data) <= _MAX_IMAGE_BYTES and not was_drafted
    if not (media_type and is_upright and fits and image.mode != "CMYK"):
        is_photo = image.format in ("JPEG", "MPO")
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # 16 bits a pixel would be clipped to white
            image = image.convert("I").point(lambda value: value / 256)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("RGB")
        image.thumbnail((_MAX_EDGE, _MAX_EDGE), Image.Resampling.LANCZOS)
        for format, quality in [("PNG", 0), ("JPEG", 90), ("JPEG", 60)][is_photo:]:
            image.save(saved := io.BytesIO(), format, quality=quality)
            data, media_type = saved.getvalue(), _SENDABLE[format]
            if len(data) <= _MAX_IMAGE_BYTES:
                break
    return Media(name, media_type or "", pixels=image.width * image.height), data
