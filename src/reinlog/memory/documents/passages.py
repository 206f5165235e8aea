"""Cutting text into passages of a size that one vector can stand for."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

from semantic_text_splitter import TextSplitter

from reinlog.events import Json
from reinlog.text import one_line

PASSAGE_BYTES = 1_000  # bytes follow tokens more evenly across scripts than characters do
_STRETCH, _BREAKS = 50_000, ("\n\n", "\n", ". ", "。", " ")
_LONGEST_SECTION = 500


class Passage(NamedTuple):
    text: str
    place: Json  # where in its file


@cache
def _splitter(characters: int) -> TextSplitter:
    return TextSplitter(characters, overlap=characters // 8)


def split(text: str) -> list[str]:
    """At the largest breaks that make the parts fit: paragraphs, lines, sentences, words."""
    if (size := len(text.encode())) <= PASSAGE_BYTES:
        return [text.strip()] if text.strip() else []
    splitter = _splitter(PASSAGE_BYTES * len(text) // size // 50 * 50)
    return [part for stretch in _stretches(text) for part in splitter.chunks(stretch)]


def _stretches(text: str) -> Iterator[str]:
    """Where breaks are few, the splitter's time grows with the square of what it is given."""
    start = 0
    while len(text) - start > _STRETCH:
        breaks = (text.rfind(mark, start + _STRETCH // 2, start + _STRETCH) + len(mark) for mark in _BREAKS)
        end = next((place for place in breaks if place > start + _STRETCH // 2), start + _STRETCH)
        yield text[start:end]
        start = end
    yield text[start:]


def passages(text: str, place: Json, title: str = "") -> Iterator[Passage]:
    """Each starts with the title, without which a part may not say what it is about."""
    title = one_line(title, 200)
    return (Passage(f"{title}\n{part}" if title else part, place) for part in split(text))


def in_section(section: str) -> Json:
    return {"section": one_line(section, _LONGEST_SECTION)} if section else {}


def labelled(pairs: Iterable[tuple[str, str]]) -> str:
    """A row or a record, with each value beside its name."""
    return "; ".join(f"{name}: {value}" if name else value for name, value in pairs if value)
