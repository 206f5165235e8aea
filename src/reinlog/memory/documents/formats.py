"""Which reader a file gets."""

import json
from collections.abc import Callable, Iterator

from reinlog.memory.documents import prose, records
from reinlog.memory.documents.passages import Passage
from reinlog.text import composed

Reader = Callable[[bytes], Iterator[Passage]]


def _of_text(read: Callable[[str], Iterator[Passage]]) -> Reader:
    def read_bytes(data: bytes) -> Iterator[Passage]:
        try:
            text = data.decode(json.detect_encoding(data))
        except UnicodeError:
            raise ValueError("it is not Unicode text. Save it as UTF-8") from None
        if "\0" in text:
            raise ValueError("it is not text")
        return read(composed(text).replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " "))

    return read_bytes


READERS: dict[str, Reader] = {
    **dict.fromkeys((".md", ".markdown"), _of_text(prose.read_markdown)),
    **dict.fromkeys((".txt", ".text", ".rst"), _of_text(prose.read_text)),
    **dict.fromkeys((".html", ".htm"), prose.read_html),
    ".pdf": prose.read_pdf,
    ".docx": prose.read_docx,
    **dict.fromkeys((".csv", ".tsv"), _of_text(records.read_csv)),
    ".json": _of_text(records.read_json),
    **dict.fromkeys((".jsonl", ".ndjson"), _of_text(records.read_json_lines)),
}
