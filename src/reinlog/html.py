"""A web page as text that a model can read."""


def to_markdown(html: bytes, charset: str | None = None, without: tuple[str, ...] = ()) -> str:
    from bs4 import BeautifulSoup
    from markdownify import MarkdownConverter

    page = BeautifulSoup(html, "html.parser", from_encoding=charset)
    for unseen in page(["script", "style", "template", "svg", "img", *without]):
        unseen.decompose()
    converter = MarkdownConverter(
        heading_style="ATX", table_infer_header=True, escape_underscores=False, escape_asterisks=False
    )
    try:
        return str(converter.convert_soup(page)).strip()
    except RecursionError:  # tags that are never closed nest without end
        return page.get_text("\n", strip=True)
