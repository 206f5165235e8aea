"""A PDF, checked and measured for the budget."""

import io
import logging
from collections.abc import Iterator
from itertools import accumulate, count

import pypdf
from pypdf.generic import IndirectObject, StreamObject

from reinlog.errors import ConfigError
from reinlog.events import Media
from reinlog.text import well_formed

_MAX_PDF_BYTES = 23 << 20  # many platforms take 32 MB in a request, and base64 adds a third
_MAX_PAGES = 600
_MAX_UNPACKED_BYTES, _MAX_OPERATIONS = 200 << 20, 5_000_000
logging.getLogger("pypdf").addHandler(logging.NullHandler())


def prepare_pdf(data: bytes, name: str) -> tuple[Media, bytes]:
    if len(data) > _MAX_PDF_BYTES:
        raise ConfigError(f"{name} is larger than {_MAX_PDF_BYTES >> 20} MB, the most that a request holds. Split it.")
    try:
        reader = pypdf.PdfReader(io.BytesIO(data))
        if not 0 < (pages := len(reader.pages)) <= _MAX_PAGES:
            raise ValueError(f"it has {pages} pages, and a request holds 1 to {_MAX_PAGES}")
        text_bytes = _text_bytes(reader)
        if reader.is_encrypted:  # it opened without a password, but providers refuse any encryption
            pypdf.PdfWriter(clone_from=reader).write(plain := io.BytesIO())
            data = plain.getvalue()
    except pypdf.errors.FileNotDecryptedError:
        raise ConfigError(f"{name} needs a password. Save a copy without one.") from None
    except Exception as error:
        raise ConfigError(f"{name} is not a usable PDF: {error}.") from None
    return Media(name, "application/pdf", pages=pages, text_bytes=text_bytes), data


class _TooMuch(BaseException):
    """Not an Exception, which pypdf would pass over inside a form."""


def _text_bytes(reader: pypdf.PdfReader) -> int:
    """pypdf limits each stream, but not their sum, nor how often one is drawn."""
    if any(total > _MAX_UNPACKED_BYTES for total in accumulate(_unpacked_sizes(reader))):
        raise ValueError(f"apart from its images, it unpacks to over {_MAX_UNPACKED_BYTES >> 20} MB")
    operations = count()

    def tally(*_: object) -> None:
        if next(operations) > _MAX_OPERATIONS:
            raise _TooMuch

    try:
        return sum(len(well_formed(page.extract_text(visitor_operand_before=tally)).encode()) for page in reader.pages)
    except _TooMuch:
        raise ValueError(f"it has over {_MAX_OPERATIONS:,} drawing operations") from None


def _unpacked_sizes(reader: pypdf.PdfReader) -> Iterator[int]:
    """Of each stream that is not an image; and of each page's own again, since they may all be the same one."""
    for generation, numbers in list(reader.xref.items()):
        for number in list(numbers):
            try:
                found = reader.get_object(IndirectObject(number, generation, reader))
                is_unpacked = isinstance(found, StreamObject) and found.get("/Subtype") != "/Image"
                yield len(found.get_data()) if is_unpacked else 0  # type: ignore[union-attr]
            except pypdf.errors.LimitReachedError:
                raise
            except Exception:  # a damaged object that no page uses does no harm
                continue
    for page in reader.pages:
        yield 0 if (content := page.get_contents()) is None else len(content.get_data())
