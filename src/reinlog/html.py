"""A web page as text that a model can read."""

import re

_METADATA = re.compile(r"\A---\n\S.*?\n---\n", re.S)


def to_markdown(html: bytes, charset: str | None = None, without: tuple[str, ...] = ()) -> str:
    """Without the elements of those names. Unless `charset` is given, the page says how it is encoded."""
    from bs4 import UnicodeDammit
    from html_to_markdown import ConversionOptions, PreprocessingOptions, convert

    options = ConversionOptions(
        exclude_selectors=["svg", *without],
        extract_metadata="title" not in without,
        skip_images=True,
        compact_tables=True,
        hidden_content="reachable",  # such as a tab that is not the open one
        preprocessing=PreprocessingOptions(remove_navigation=False, remove_forms=False),
    )
    page = convert(UnicodeDammit(html, [charset] if charset else [], is_html=True).unicode_markup or "", options)
    # The title is worth reading, but it comes with all of the page's other metadata.
    title = page.metadata.document.title if options.extract_metadata and page.metadata else ""
    return f"{title or ''}\n\n{_METADATA.sub('', page.content or '').strip()}".strip()
