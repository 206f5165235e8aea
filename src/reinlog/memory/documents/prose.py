"""Text, Markdown, and what converts to it."""

import io
import re
import zipfile
from collections.abc import Iterator
from itertools import chain, groupby, pairwise

from markdown_it import MarkdownIt
from markdown_it.token import Token

from reinlog.html import to_markdown
from reinlog.memory.documents.passages import Passage, in_section, labelled, passages
from reinlog.text import composed

MAX_DOCX_XML_BYTES = 50 << 20
_FRONT_MATTER = re.compile(r"\A---\n(\w+:.*?)\n---$", re.S | re.M)
_parser = MarkdownIt("commonmark").enable("table").disable("inline")


def read_text(text: str) -> Iterator[Passage]:
    return passages(text, {})


def read_markdown(text: str) -> Iterator[Passage]:
    for section, blocks in groupby(_blocks(_FRONT_MATTER.sub(r"\1\n", text)), lambda block: block[0]):
        yield from passages("\n\n".join(block for _, block in blocks), in_section(section), section)


def _blocks(text: str) -> Iterator[tuple[str, str]]:
    """Each with the headings that it stands under."""
    lines, headings = text.split("\n"), dict[str, str]()
    for node, following in pairwise(chain(_top_level(_parser.parse(text)), [None])):
        assert node
        first = node[0]
        assert first.map
        if first.type == "heading_open":
            title, above = (
                node[1].content.strip("*_ "),
                {tag: name for tag, name in headings.items() if tag < first.tag},
            )
            # A heading with nothing under it is a statement, such as an address in large type.
            if not following or (following[0].type == "heading_open" and following[0].tag <= first.tag):
                yield " > ".join(above.values()), title
            headings = above | {first.tag: title}
        elif first.type != "hr":
            block = _table(node) if first.type == "table_open" else "\n".join(lines[slice(*first.map)]).rstrip()
            yield " > ".join(headings.values()), block


def _top_level(tokens: list[Token]) -> Iterator[list[Token]]:
    starts = [place for place, token in enumerate(tokens) if token.level == 0 and token.nesting >= 0]
    return (tokens[start:end] for start, end in pairwise([*starts, len(tokens)]))


def _table(tokens: list[Token]) -> str:
    """With the header in every row, since a cut may part them."""
    cells, width = (
        [token.content for token in tokens if token.type == "inline"],
        sum(t.type == "th_open" for t in tokens),
    )
    header, *rows = (cells[start : start + width] for start in range(0, len(cells), width))
    return "\n".join(labelled(zip(header, row, strict=True)) for row in rows) or "; ".join(header)


def read_html(data: bytes) -> Iterator[Passage]:
    return read_markdown(composed(to_markdown(data, without=("nav", "title"))))


def read_docx(data: bytes) -> Iterator[Passage]:
    import mammoth

    if not zipfile.is_zipfile(file := io.BytesIO(data)):
        raise ValueError("it is damaged, has a password or is an old .doc. Save it anew as .docx")
    with zipfile.ZipFile(file) as archive:
        parts = (part for part in archive.infolist() if part.filename.endswith((".xml", ".rels")))  # images stay packed
        if sum(part.file_size for part in parts) > MAX_DOCX_XML_BYTES:
            raise ValueError(f"its text unpacks to over {MAX_DOCX_XML_BYTES >> 20} MB. Split it")
    page = mammoth.convert_to_html(file, style_map="p[style-name='Title'] => h1:fresh", convert_image=lambda image: [])
    return read_markdown(composed(to_markdown(page.value.encode(), "utf-8")))


def read_pdf(data: bytes) -> Iterator[Passage]:
    import pypdf

    try:
        pages = [composed(page.extract_text()) for page in pypdf.PdfReader(io.BytesIO(data)).pages]
    except pypdf.errors.FileNotDecryptedError:
        raise ValueError("it needs a password. Save a copy without one") from None
    if not any(map(str.strip, pages)):
        raise ValueError("it has no text. If it is a scan, run OCR on it first")
    for number, text in enumerate(pages, 1):
        yield from passages(text, {"page": number})
