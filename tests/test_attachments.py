import base64
import io
import random
import sqlite3
from contextlib import closing

import pypdf
import pytest
from double import Refuse, use
from helpers import last_message, of_type, text_of
from PIL import Image

from reinlog import Attachment, ConfigError, tool
from reinlog.tools.attachments import prepare


def picture(format="PNG", size=(60, 40), mode="RGB", color="red", **options):
    Image.new(mode, size, color).save(saved := io.BytesIO(), format, **options)
    return saved.getvalue()


def locked_pdf(password):
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(picture("PDF")))
    writer.encrypt(password, "owner")
    writer.write(saved := io.BytesIO())
    return saved.getvalue()


def opened(data):
    ((media, fitted),) = prepare(data)
    image = Image.open(io.BytesIO(fitted))
    assert (Image.MIME[image.format], image.width * image.height) == (media.media_type, media.pixels)
    return image


async def test_files_are_sent_as_they_are_stored_once_and_outlive_their_path(make_agent, provider, model, tmp_path):
    files = {"really-a-png.jpg": picture(), "invoice.pdf": picture("PDF"), "note.txt": "\ufeffGhi chú\r\n".encode()}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    agent = make_agent("a", "b", "c", model=model)
    await agent.run("Read these", attachments=list(files))
    await agent.run(attachments=list(files), session_id="s")
    for name in files:
        (tmp_path / name).unlink()
    await make_agent(model=model).run("again", session_id="s")
    sent = text_of(provider.requests[2]["messages"][0])
    assert all(base64.b64encode(files[name]).decode() in sent for name in list(files)[:2])
    assert all(words in sent for words in ("image/png", "application/pdf", "\\nGhi chú\\n"))
    with closing(sqlite3.connect(".reinlog/journal.db")) as db:
        assert db.execute("SELECT count(*) FROM blobs").fetchone() == (2,)


async def test_an_image_is_reserved_by_its_pixels_not_its_bytes(make_agent):
    noise = Image.frombytes("RGB", (800, 800), random.Random(0).randbytes(800 * 800 * 3))
    noise.save(saved := io.BytesIO(), "PNG")
    agent = make_agent("ok", max_budget_usd=0.05)
    assert (await agent.run("go", attachments=[saved.getvalue()], session_id="s")).subtype == "success"
    assert 800 * 800 / 750 < of_type(await agent.history("s"), "model_requested")[0].prompt_bound < 3000


def test_a_phone_photo_is_turned_upright_and_made_small_enough():
    sideways = Image.Exif()
    sideways[0x0112] = 6
    assert opened(picture("JPEG", (4032, 3024), exif=sideways)).size == (1500, 2000)
    assert opened(picture("JPEG", (8000, 8000))).size == (2000, 2000)


def test_scanners_formats_are_converted_with_every_page():
    assert opened(picture("BMP")).getpixel((0, 0)) == (255, 0, 0)
    assert opened(picture("JPEG", mode="CMYK")).mode == "RGB"
    assert opened(picture("TIFF", mode="I;16", color=0x8000)).getpixel((0, 0)) == (128, 128, 128)
    assert opened(picture("TIFF", mode="RGBA", color=(0, 0, 0, 0))).getpixel((0, 0)) == (255, 255, 255)
    scan = picture("TIFF", save_all=True, append_images=[Image.new("RGB", (5, 5))])
    assert [media.pixels for media, _ in prepare(scan)] == [2400, 25]


def test_a_pdf_that_is_only_protected_against_editing_is_opened():
    ((_, data),) = prepare(locked_pdf(""))
    assert not pypdf.PdfReader(io.BytesIO(data)).is_encrypted


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("missing.png", "No such file"),
        (b"", "is empty"),
        (picture(size=(500, 500))[:200], "not a usable image"),
        (b"%PDF-1.7 nothing", "not a usable PDF"),
        (locked_pdf("secret"), "needs a password"),
        (b"PK\x03\x04\x00\xff", "not an image"),
        (Attachment(b"<html>404</html>", "invoice.png"), "invoice.png is not an image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_attachment_is_refused_before_anything_is_spent(source, words, make_agent, provider):
    with pytest.raises(ConfigError, match=words):
        await make_agent().run("go", attachments=[source])
    assert provider.requests == []


async def test_tools_can_show_the_model_an_image(make_agent, provider, model, tmp_path):
    (tmp_path / "a.png").write_bytes(picture())
    chart = tool(lambda: ["The chart:", Attachment(picture(color="blue")), Attachment(b"\xff")], name="chart")
    calls = [use("Read", file_path="a.png"), use("chart")]
    result = await make_agent(calls, "ok", model=model, tools=["Read", chart]).run("go")
    assert last_message(provider).count("image/png") == 2
    assert "Cannot show this file" in result.tool_calls[1].output


async def test_an_image_that_the_provider_refuses_does_not_break_the_session(make_agent, provider):
    agent = make_agent(lambda body: Refuse(400, "Could not process image") if "base64" in text_of(body) else "ok")
    assert (
        await agent.run("What is this?", attachments=[Attachment(picture(), "a.png")], session_id="s")
    ).result == "ok"
    assert all(words in last_message(provider) for words in ("What is this?", "a.png is left out"))
    await agent.run("again", session_id="s")
    assert len(provider.requests) == 3


async def test_a_gateways_limit_on_bytes_costs_old_images_and_not_the_context_window(make_agent, provider):
    agent = make_agent(lambda body: Refuse(413, "Too large") if text_of(body).count("base64") > 1 else "ok")
    for color in ("red", "blue"):
        assert (await agent.run("Look", attachments=[picture(color=color)], session_id="s")).result == "ok"
    assert ("base64" in last_message(provider), provider.requests[-1]["max_tokens"]) == (True, 16_000)
