import re
from decimal import Decimal
from pathlib import Path

import aiohttp
import pytest
import yarl
from double import Say, use
from helpers import last_message, program
from playwright.async_api import async_playwright, expect
from served import KEY, MODEL, TOOLSET
from team import Team, plan, step

HOSTILE = '<img src=x onerror="document.title=1"><script>document.title=1</script>'
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture
async def page():
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)
        page, problems = await browser.new_page(), []
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("console", lambda said: "Content Security Policy" in said.text and problems.append(said.text))
        yield page
        await browser.close()
    assert problems == []


async def log_in(page, server, path="/"):
    await page.goto(server.url + path)
    await page.get_by_label("API key").fill(KEY)
    await page.get_by_role("button", name="Log in").click()
    await page.wait_for_url(server.url + path)


async def test_a_person_follows_approves_denies_interrupts_and_chats(server, provider, page):
    ask = {"name": "write", "permission_policy": {"type": "always_ask"}}
    await server.api.agents.create(name=HOSTILE, model=MODEL, tools=[TOOLSET | {"configs": [ask]}])
    provider.script = [
        Say(HOSTILE, [use("Write", file_path="a", content=HOSTILE)]),
        use("Write", file_path="b", content="x"),
        Say(f"Đang nghĩ {HOSTILE}", fault="stall"),
        "Chào anh.",
    ]
    await log_in(page, server)
    await page.get_by_label("Message").fill(f"Kiểm tra đĩa {HOSTILE}")
    await page.get_by_role("button", name="Start").click()

    await expect(page.locator("#step-1 .prose")).to_have_text(HOSTILE)
    await page.get_by_role("button", name="Approve").click()
    await expect(page.locator("#waiting dd").first).to_have_text("b")
    await page.get_by_label("Reason").fill("Không được.")
    await page.get_by_label("Reason").press("Enter")
    await expect(page.locator("#typing")).to_contain_text("Đang nghĩ <img")
    assert "Không được." in last_message(provider) and [
        file.name for file in Path().glob(".reinlog/workspaces/sesn*/*")
    ] == ["a"]
    await page.get_by_role("button", name="Interrupt").click()
    await expect(page.locator("#timeline")).to_contain_text("The run was cancelled.")

    await page.get_by_label("Message").fill(" ")
    await page.get_by_role("button", name="Send").click()
    await expect(page.locator("#notice")).to_contain_text("empty")
    await page.get_by_label("Message").fill("Xin chào")
    await page.get_by_role("button", name="Send").click()
    await expect(page.locator("#step-3")).to_contain_text("Chào anh.")
    await expect(page.locator("#summary")).to_contain_text("success")

    await page.get_by_role("button", name="Next step").click()
    await expect(page.locator("#step-1 .arguments")).to_be_visible()
    await page.keyboard.press("j")
    await expect(page.locator(".current")).to_have_id("step-2")
    live = await page.locator("#timeline li").all_text_contents()
    await page.reload()
    assert await page.locator("#timeline li").all_text_contents() == live
    assert await page.locator("main img, main script").count() == 0

    await page.get_by_role("link", name="Where the money went").click()
    await expect(page.get_by_role("img", name="Cost per step")).to_be_visible()
    for search, found in [("kiem tra dia", 1), ("KIỂM", 1), ("%", 0)]:
        await page.goto(f"{server.url}/?search={search.replace('%', '%25')}")
        await expect(page.locator("td a")).to_have_count(found)
    await page.get_by_role("link", name="Spend").click()
    await expect(page.locator(".totals b").first).to_have_text(f"${provider.meter.bill - lost(provider):.4f}")


def lost(provider):
    usage = provider.usages[2]
    return sum(Decimal(str(provider.meter.prices[kind])) * tokens for kind, tokens in usage.items()) / 10**6


async def test_a_schedule_is_run_and_its_plan_is_shown_live(stopped_server, provider, page):
    Path("night.toml").write_text(
        'planning = true\n[[schedules]]\nname = "Đêm"\ncron = "0 2 29 2 *"\ntimezone = "UTC"\nprompt = "Look."\n'
    )
    server = await stopped_server.start("night.toml")
    provider.script = Team([plan(step("logs"), step("fix", "logs")), "Done."], logs=[Say("found", pause=1.5)])
    await log_in(page, server, "/schedules")
    await page.get_by_role("button", name="Pause").click()
    await page.get_by_role("button", name="Unpause").click()
    await page.get_by_role("button", name="Run now").click()
    await expect(page.locator("#tree .badge")).to_have_text(["in progress", "pending"])
    await expect(page.locator("#tree .badge")).to_have_text(["completed", "completed"])
    await page.locator("#tree").get_by_role("link", name="logs").click()
    await expect(page.locator("#tree")).to_contain_text("critic")
    await page.get_by_role("link", name="Schedules").click()
    await expect(page.locator("td .badge")).to_have_text("success")
    await page.get_by_role("button", name="Log out").click()
    await page.goto(server.url)
    await expect(page.get_by_label("API key")).to_be_visible()


async def test_nothing_is_shown_without_a_login_and_nothing_is_done_for_another_site(server, provider, make_agent):
    await make_agent("Its answer.").run("From a script", session_id="a/b {c}?")
    session = await server.session()
    async with aiohttp.ClientSession(server.url, cookie_jar=aiohttp.CookieJar(unsafe=True)) as http:
        for path in (
            "/",
            "/spend",
            "/schedules",
            *(f"/sessions/{session}{part}" for part in ("", "/live", "/standing", "/waste")),
        ):
            assert (await http.get(path)).url.path == "/login"
        assert (await http.post("/login", data={"key": "wrong"})).status == 401
        assert (await http.post("/login", data={"key": "x" * 9999})).status == 413
        assert (await http.post("/login", data={"key": KEY}, headers={"origin": "http://127.0.0.1:1"})).status == 403
        entered = await http.post("/login?next=//elsewhere.example", data={"key": KEY}, allow_redirects=False)
        assert (entered.headers["location"], "HttpOnly" in entered.headers["set-cookie"]) == ("/", True)
        assert (await http.get("/v1/agents")).status == 401

        listing = await http.get("/")
        assert "default-src 'none'" in listing.headers["content-security-policy"]
        (link,) = re.findall(r'href="([^"]+)">From a script', await listing.text())
        assert "Its answer." in await (await http.get(yarl.URL(link, encoded=True))).text()
        form = {"message": "go", "token": re.search(r'name="token" value="(\w+)"', await listing.text())[1]}
        for changes, headers in [({"token": "é"}, {}), ({}, {"sec-fetch-site": "same-site"}), ({}, {"origin": "null"})]:
            assert (await http.post(f"/sessions/{session}/message", data=form | changes, headers=headers)).status == 403
        assert await server.events(session) == []
        cookies = http.cookie_jar.filter_cookies(listing.url)
        await http.post("/logout", data=form)
        assert (await http.get("/", cookies=cookies)).url.path == "/login"
