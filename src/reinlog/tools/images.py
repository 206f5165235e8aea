"""An image, checked and put in a form that providers accept."""

import io
import warnings
from collections.abc import Iterator
from itertools import islice

from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError

from reinlog.errors import ConfigError
from reinlog.events import Media

_MAX_IMAGE_BYTES = 3_700_000  # 5 MB in base64
_MAX_EDGE = 2000  # what Claude accepts once a request holds many images
_MAX_PIXELS, _STRIP_PIXELS = 120_000_000, 1_000_000
_MAX_SCANNED_PAGES, _MAX_SCANNED_PIXELS = 100, 1_000_000_000
_SENDABLE = {"PNG": "image/png", "JPEG": "image/jpeg", "GIF": "image/gif", "WEBP": "image/webp"}
_ORIENTATION = 0x0112


def prepare_images(data: bytes, name: str) -> Iterator[tuple[Media, bytes]]:
    """One for each page, and none if this is not an image."""
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data), formats=[*_SENDABLE, "TIFF", "BMP", "AVIF"])
        pages = _count_pages(image)
        for page in range(pages):
            image.seek(page)
            image.draft(None, (_MAX_EDGE, _MAX_EDGE))
            image.load()
            yield _fit(image, data, f"{name} page {page + 1}" if pages > 1 else name)
    except UnidentifiedImageError:
        return
    except Exception as error:  # a damaged file can make a decoder raise nearly anything
        if not data.startswith(b"BM") or b"\0" in data[:64]:  # else it is text that starts like a bitmap
            raise ConfigError(f"{name} is not a usable image: {error}.") from None


def _count_pages(image: Image.Image) -> int:
    """A scanner saves its pages in one TIFF. Their sizes are checked before any is unpacked."""
    frames = ImageSequence.Iterator(image) if image.format == "TIFF" else [image]
    sizes = [frame.width * frame.height for frame in islice(frames, _MAX_SCANNED_PAGES + 1)]
    if max(sizes) > _MAX_PIXELS:
        raise ValueError(f"it has over {_MAX_PIXELS // 10**6} megapixels")
    if len(sizes) > _MAX_SCANNED_PAGES or sum(sizes) > _MAX_SCANNED_PIXELS:
        raise ValueError(
            f"it has over {_MAX_SCANNED_PAGES} pages or {_MAX_SCANNED_PIXELS // 10**6:,} megapixels in all"
        )
    return len(sizes)


def _shrunk(image: Image.Image) -> Image.Image:
    """In RGB, on white. A strip at a time, since each conversion of a whole large image would take its size again."""
    factor = max(1, max(image.size) // (2 * _MAX_EDGE))
    small = Image.new("RGB", (-(-image.width // factor), -(-image.height // factor)))
    rows = factor * max(1, _STRIP_PIXELS // (image.width * factor))
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        if strip.mode.startswith("I"):  # 16 bits a pixel would be clipped to white
            strip = strip.convert("I").point(lambda value: value / 256)
        if strip.has_transparency_data:
            strip = Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip.convert("RGBA"))
        small.paste(strip.convert("RGB").reduce(factor), (0, top // factor))
    small.thumbnail((_MAX_EDGE, _MAX_EDGE), Image.Resampling.LANCZOS)
    return small


def _fit(image: Image.Image, data: bytes, name: str) -> tuple[Media, bytes]:
    """The file as it is, or else upright and small enough: a photo from a phone is neither."""
    media_type = _SENDABLE.get(image.format or "")
    orientation = image.getexif().get(_ORIENTATION, 1)
    was_drafted = image.format == "JPEG" and getattr(image, "decoderconfig", (1,))[:1] not in ((), (1,))
    fits = max(image.size) <= _MAX_EDGE and len(data) <= _MAX_IMAGE_BYTES and not was_drafted
    if not (media_type and orientation == 1 and fits and image.mode != "CMYK"):
        is_photo = image.format in ("JPEG", "MPO")
        image = _shrunk(image)
        image.getexif()[_ORIENTATION] = orientation
        image = ImageOps.exif_transpose(image)
        for format, quality in [("PNG", 0), ("JPEG", 90), ("JPEG", 60)][is_photo:]:
            image.save(saved := io.BytesIO(), format, quality=quality)
            data, media_type = saved.getvalue(), _SENDABLE[format]
            if len(data) <= _MAX_IMAGE_BYTES:
                break
    return Media(name, media_type or "", pixels=image.width * image.height), data
