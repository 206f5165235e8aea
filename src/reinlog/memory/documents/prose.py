"""Text, Markdown, and what converts to it."""

import io
import logging
import re
import zipfile
from collections.abc import Iterator
from itertools import groupby, pairwise

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from reinlog.html import to_markdown
from reinlog.memory.documents.passages import Passage, labelled, passages
from reinlog.text import composed

_MOST_UNPACKED_BYTES = 500 << 20
_FRONT_MATTER = re.compile(r"\A---\n(\w+:.*?)\n---$", re.S | re.M)
_parser = MarkdownIt("commonmark").enable("table").disable("inline")
_QUIET = logging.NullHandler()


def read_text(text: str) -> Iterator[Passage]:
    return passages(text, {})


def read_markdown(text: str) -> Iterator[Passage]:
    for section, blocks in groupby(_blocks(_FRONT_MATTER.sub(r"\1\n", text)), lambda block: block[0]):
        yield from passages("\n\n".join(block for _, block in blocks), {"section": section} if section else {}, section)


def _blocks(text: str) -> Iterator[tuple[str, str]]:
    """Each with the headings that it stands under."""
    lines, headings = text.split("\n"), dict[str, str]()
    for node, following in pairwise([*SyntaxTreeNode(_parser.parse(text)).children, None]):
        assert node and node.map
        if node.type == "heading":
            title = node.children[0].content.strip("*_ ")
            # A heading with nothing under it is a statement, such as an address in large type.
            if not following or (following.type == "heading" and following.tag <= node.tag):
                yield " > ".join(name for tag, name in headings.items() if tag < node.tag), title
            headings = {tag: name for tag, name in headings.items() if tag < node.tag} | {node.tag: title}
        elif node.type != "hr":
            block = _table(node) if node.type == "table" else "\n".join(lines[slice(*node.map)]).rstrip()
            yield " > ".join(headings.values()), block


def _table(table: SyntaxTreeNode) -> str:
    """With the header in every row, since a cut may part them."""
    header, *rows = (
        [cell.children[0].content for cell in row.children] for part in table.children for row in part.children
    )
    return "\n".join(labelled(zip(header, row, strict=False)) for row in rows) or "; ".join(header)


def read_html(data: bytes) -> Iterator[Passage]:
    return read_markdown(composed(to_markdown(data, without=("nav", "title"))))


def read_docx(data: bytes) -> Iterator[Passage]:
    import mammoth

    if not zipfile.is_zipfile(file := io.BytesIO(data)):
        raise ValueError("it is damaged, has a password or is an old .doc. Save it anew as .docx")
    with zipfile.ZipFile(file) as archive:
        if sum(member.file_size for member in archive.infolist()) > _MOST_UNPACKED_BYTES:
            raise ValueError(f"it unpacks to over {_MOST_UNPACKED_BYTES >> 20} MB")
    page = mammoth.convert_to_html(file, style_map="p[style-name='Title'] => h1:fresh", convert_image=lambda image: [])
    return read_markdown(composed(to_markdown(page.value.encode(), "utf-8")))


def read_pdf(data: bytes) -> Iterator[Passage]:
    import pypdf

    logging.getLogger("pypdf").addHandler(_QUIET)
    try:
        pages = [composed(page.extract_text()) for page in pypdf.PdfReader(io.BytesIO(data)).pages]
    except pypdf.errors.FileNotDecryptedError:
        raise ValueError("it needs a password. Save a copy without one") from None
    if not any(map(str.strip, pages)):
        raise ValueError("it has no text. If it is a scan, run OCR on it first")
    for number, text in enumerate(pages, 1):
        yield from passages(text, {"page": number})
