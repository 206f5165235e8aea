"""Files into memory."""

import io
import json
import os
import shutil
import unicodedata
import zipfile
from pathlib import Path

import pytest
from helpers import REMOTE, refusal_under_memory_cap, texts_in
from test_attachments import locked_pdf, picture

from reinlog import ConfigError, EmbeddingError
from reinlog.memory.documents.formats import READERS
from reinlog.memory.documents.reading import parse
from reinlog.memory.importing import import_export

CSV = 'Mã,Tên,Giá\nA1,"Áo, trắng","1,5"\nA2,Quần,2\n'
ROWS = ["Mã: A1; Tên: Áo, trắng; Giá: 1,5", "Mã: A2; Tên: Quần; Giá: 2"]


def read(suffix, data):
    return list(READERS[suffix](data.encode() if isinstance(data, str) else data))


def pdf(*pages):
    from pypdf import PdfWriter
    from pypdf.generic import DictionaryObject, NameObject, StreamObject

    def entries(**given):
        return DictionaryObject(
            {
                NameObject(f"/{key}"): NameObject(value) if isinstance(value, str) else value
                for key, value in given.items()
            }
        )

    writer = PdfWriter()
    for text in pages:
        page, stream = writer.add_blank_page(300, 300), StreamObject()
        stream.set_data(f"BT /F 12 Tf 9 99 Td ({text}) Tj ET".encode())
        page.update(
            entries(Resources=entries(Font=entries(F=entries(Type="/Font", Subtype="/Type1", BaseFont="/Helvetica"))))
        )
        page.replace_contents(stream)
    writer.write(data := io.BytesIO())
    return data.getvalue()


def docx(body):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        space = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
        archive.writestr("word/document.xml", f'<w:document xmlns:w="{space}"><w:body>{body}</w:body></w:document>')
    return data.getvalue()


def paragraph(text, style="Normal"):
    return f'<w:p><w:pPr><w:pStyle w:val="{style}"/></w:pPr><w:r><w:t>{text}</w:t></w:r></w:p>'


@pytest.mark.parametrize(
    "saved",
    [
        CSV,
        "\ufeff" + CSV.replace("\n", "\r\n"),
        "Mã;Tên;Giá\nA1;Áo, trắng;1,5\nA2;Quần;2",
        "Bảng giá, 2027;;\n;;\nMã;Tên;Giá\nA1;Áo, trắng;1,5\n;;\nA2;Quần;2\n;;\n",
        "Bảng giá\nNgày,2027-01-02\n\n" + CSV,
        "sep=;\nMã;Tên;Giá;\nA1;Áo, trắng;1,5;\nA2;Quần;2;\n",
        "Mã\tTên\tGiá\r\nA1\tÁo, trắng\t1,5\r\nA2\tQuần\t2\r\n".encode("utf-16"),
        unicodedata.normalize("NFD", CSV).replace("\n", "\r"),
        CSV.replace(" ", "\xa0"),
        CSV.replace("\nA2", "\nMã,Tên,Giá\nA2"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(saved):
    assert read(".csv", saved) == [(ROWS[0], {"record": 1}), (ROWS[1], {"record": 2})]


@pytest.mark.parametrize(
    ("suffix", "data"),
    [
        (".md", "# Shop\n## Đổi trả\nTrong 14 ngày.\n\n## Phí\n| Nơi | Giá |\n|---|---|\n| Huế | 5 |\n"),
        (".md", "\ufeffShop\r\n===\r\n\r\nĐổi trả\r\n---\r\nTrong 14 ngày.\r\n## Phí\r\nNơi|Giá\r\n-|-\r\nHuế|5"),
        (
            ".html",
            "<title>x</title><nav>Menu</nav><script>no()</script><h1>Shop</h1><h2>Đổi trả</h2><p>Trong 14 ng&agrave;y.</p><h2>Phí</h2><table><tr><td>Nơi</td><td>Giá</td></tr><tr><td>Huế</td><td>5</td></tr></table>",
        ),
        (
            ".docx",
            docx(
                paragraph("Shop", "Heading1")
                + paragraph("Đổi trả", "Heading2")
                + paragraph("Trong 14 ngày.")
                + paragraph("Phí", "Heading2")
                + "<w:tbl>"
                + "".join(
                    f"<w:tr><w:tc>{paragraph(a)}</w:tc><w:tc>{paragraph(b)}</w:tc></w:tr>"
                    for a, b in [("Nơi", "Giá"), ("Huế", 5)]
                )
                + "</w:tbl>"
            ),
        ),
    ],
    ids=["markdown", "markdown from Windows", "html", "docx"],
)
def test_sections_are_cited_and_rows_keep_their_header(suffix, data):
    assert read(suffix, data) == [
        ("Shop > Đổi trả\nTrong 14 ngày.", {"section": "Shop > Đổi trả"}),
        ("Shop > Phí\nNơi: Huế; Giá: 5", {"section": "Shop > Phí"}),
    ]


def test_pages_and_records_are_cited():
    assert read(".pdf", pdf("first", "", "third")) == [("first", {"page": 1}), ("third", {"page": 3})]
    assert read(".json", '{"shop": "Huế", "faq": [{"q": "Ship?", "a": {"fee": 1.50, "to": ["A", "B"]}}]}') == [
        ("shop: Huế", {}),
        ("q: Ship?; a.fee: 1.50; a.to: A, B", {"section": "faq", "record": 1}),
    ]


@pytest.mark.parametrize("sentence", ["Sentence {} is here. ", "这是第{}个句子。", "word{} "])
def test_long_text_is_cut_between_sentences_and_none_is_lost(sentence):
    sentences = [sentence.format(n) for n in range(500)]
    parts = [text for text, _ in read(".txt", "".join(sentences))]
    assert all(len(part.encode()) <= 1100 for part in parts)
    assert all(any(one.strip() in part for part in parts) for one in sentences)


async def test_adding_a_folder_again_touches_only_what_changed(make_memory, provider, tmp_path, monkeypatch):
    for name, text in {
        "a.md": "# One\nfirst\n# Two\nsecond",
        "b.txt": "gone soon",
        "sub/c.txt": "steady",
        "d.txt": "breaks",
        ".env.txt": "hidden",
    }.items():
        (path := Path("project/docs", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    Path("other/docs").mkdir(parents=True)
    Path("other/docs/b.txt").write_text("elsewhere")
    async with make_memory(embedder=REMOTE, store="project/store/") as memory:
        assert (await memory.add_files("project/docs")).passages == 5
        await memory.add_files("other/docs")
    shutil.move("project", "moved")
    monkeypatch.chdir("moved")
    Path("docs/a.md").write_text("# One\nfirst\n# Two\nchanged")
    Path("docs/b.txt").unlink()
    Path("docs/d.txt").write_bytes(b"caf\xe9")
    provider.embeddings.requests.clear()
    memory = make_memory(embedder=REMOTE, store="store/")
    report = await memory.add_files("docs")
    assert (report.added, report.unchanged, report.removed, list(report.failed)) == (
        ["docs/a.md"],
        ["docs/sub/c.txt"],
        ["docs/b.txt"],
        ["docs/d.txt"],
    )
    assert provider.embeddings.texts == ["Two\nchanged"]
    assert sorted(await texts_in(memory)) == ["One\nfirst", "Two\nchanged", "breaks", "elsewhere", "steady"]


def test_the_command_reports_each_unreadable_file_and_adds_the_rest(cli):
    broken = {
        "scan.pdf": (picture("PDF"), "OCR"),
        "locked.pdf": (locked_pdf("x"), "password"),
        "old.docx": (b"\xd0\xcf", "Save it anew"),
        "cut.json": (b'{"a": ', "line 1"),
        "quote.csv": (b'a,b\n1,"2\n3,4', "quotation"),
        "empty.md": (b"", "no text"),
    }
    Path("docs").mkdir()
    for name, (data, _) in {**broken, "GIÁ.CSV": (CSV.encode(), ""), "photo.png": (picture(), "")}.items():
        Path("docs", name).write_bytes(data)
    done = cli("memory", "add", "docs", "--embedder", "none", "--metadata", '{"lang": "vi"}')
    assert (done.returncode, done.stdout) == (1, "Added 1 file in 2 passages, 6 failed.\n")
    for name, (_, words) in {**broken, "photo.png": (0, "Skipped")}.items():
        assert any(name in line and words in line for line in done.stderr.splitlines()), name
    assert "docs/GIÁ.CSV, record 1" in cli("memory", "search", "ao trang", "--where", '{"lang": "vi"}').stdout
    assert cli("memory", "forget", "--source", "docs").stdout == "Deleted 2 items.\n"
    assert cli("memory", "add", "docs/GIÁ.CSV").stdout == "Added 1 file in 2 passages.\n"


def test_an_export_of_everyone_imports_as_it_was(cli):
    first = cli("memory", "add", "--text", "cỡ M", "--user", "u", "--embedder", "none").stdout.strip()
    cli("memory", "add", "--text", "cỡ L", "--user", "u", "--replaces", first)
    cli("memory", "add", "--text", "for all")
    Path("all.jsonl").write_text(exported := cli("memory", "export", "--all-users").stdout)
    assert cli("memory", "import", "all.jsonl", "--store", "new/", "--embedder", "none").stdout == "Imported 3 items.\n"
    assert cli("memory", "export", "--all-users", "--store", "new/").stdout == exported
    assert [hit["text"] for hit in json.loads(cli("memory", "list", "--json", "--store", "new/").stdout)] == ["for all"]
    assert "replaced" in cli("memory", "list", "--history", first, "--user", "u").stdout


def test_a_heading_may_be_missing_above_row_labels():
    assert read(".csv", ",Tên\n0,An\n1,Bình\n") == [("0; Tên: An", {"record": 1}), ("1; Tên: Bình", {"record": 2})]


def test_text_with_no_breaks_is_cut_in_stretches_and_none_is_lost():
    words = [f"w{n}" for n in range(20_000)]
    assert {word for text, _ in read(".txt", " ".join(words)) for word in text.split()} == set(words)


async def test_a_large_file_that_is_interrupted_loses_nothing_and_pays_for_nothing_twice(make_memory, provider):
    def rows(price):
        return [f"Mã: {n}; Giá: {price}" for n in range(250)]

    async def add(price, faults=()):
        Path("a.csv").write_text("Mã,Giá\n" + "".join(f"{n},{price}\n" for n in range(250)))
        provider.embeddings.faults = list(faults)
        return await memory.add_files("a.csv")

    memory = make_memory(embedder=REMOTE)
    await add(1)
    for broken_off, then in ((2, 1), (3, 3)):
        provider.embeddings.requests.clear()
        with pytest.raises(EmbeddingError):
            await add(broken_off, [None, 401])
        assert set(await texts_in(memory)) > set(rows(1))
        assert ((await add(then)).added, await texts_in(memory)) == (["a.csv"], rows(then))
    assert (len(provider.embeddings.texts), (await add(3)).unchanged) == (250, ["a.csv"])


async def test_a_file_takes_over_its_passages_from_an_import(make_memory):
    Path("a.txt").write_text("old")
    first, second = make_memory("first"), make_memory("second")
    await first.add_files("a.txt")
    await second.add_many([item async for item in first.export()])
    await second.add_files("a.txt")
    Path("a.txt").write_text("new")
    await second.add_files("a.txt")
    assert await texts_in(second) == ["new"]


async def test_a_file_past_a_limit_is_refused_and_what_memory_had_of_it_stays(make_memory, monkeypatch):
    monkeypatch.setattr("reinlog.memory.documents.reading.SECONDS_PER_MB", 0.7)
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("word/document.xml", bytes(51 << 20))
    past = {
        "bomb.docx": (packed.getvalue(), "unpacks to over 50 MB"),
        "deep.json": (b"[" * 101 + b"]" * 101, "nested more than 100"),
        "deeper.jsonl": (b"[" * 100_000, "nested too deeply"),
        "huge.txt": (b"", "larger than 100 MB"),
        "slow.html": (b"<ol>" + b"<li>a</li>" * 50_000, "takes over 0.7 seconds"),
    }
    memory, _ = make_memory(), Path("slow.html").write_text("as it was")
    await memory.add_files("slow.html")
    for name, (data, _) in past.items():
        Path(name).write_bytes(data)
    os.truncate("huge.txt", 101 << 20)
    Path("z.csv").write_text("a,b\n1," + "long " * 30_000)
    report = await memory.add_files(*past, "z.csv")
    assert [name for name, (_, words) in past.items() if words not in report.failed[name]] == []
    assert (report.added, (await texts_in(memory))[0]) == (["z.csv"], "as it was")


def test_a_file_that_needs_too_much_memory_does_not_take_it_from_the_program():
    Path("wide.md").write_text(f"|{'h' * 400_000}|\n|-|\n" + "|1|\n" * 10_000)
    code = """
        report = await reinlog.Memory(embedder="none").add_files("wide.md")
        raise reinlog.ConfigError(report.failed["wide.md"])
    """
    assert "of memory" in refusal_under_memory_cap(code, 512)


def test_a_file_makes_only_so_many_passages(monkeypatch):
    monkeypatch.setattr("reinlog.memory.documents.reading.MAX_PASSAGES", 1)
    assert "over 1 passages" in parse(".csv", CSV.encode())


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"text": ""}', "line 3: its text is missing"),
        ('{"text": "x", "user": ["u"]}', "line 3, is not an item"),
        ('{"text": "x", "a": ' + "[" * 100_000, "line 3, is not an item"),
        ("x" * (3 << 20), "line 3, is longer than 2 MB"),
    ],
    ids=["blank", "user", "deep", "long"],
)
async def test_an_import_names_the_line_that_is_wrong_and_adds_nothing(line, words, make_memory):
    Path("m.jsonl").write_text('\ufeff{"text": "fine"}\r\n\r\n' + line)
    with pytest.raises(ConfigError, match=words):
        await import_export(memory := make_memory(), Path("m.jsonl"), print)
    assert await texts_in(memory) == []
