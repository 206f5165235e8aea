"""What every store must do."""

import asyncio
import subprocess
import sys
import time
from decimal import Decimal

import pytest
from double import Say, use
from helpers import difference, found, lookup, until

from reinlog import SessionError, StoreError, tool
from reinlog.errors import SessionBusyError, StaleOwnerError
from reinlog.events import CancelRequested, UserMessage
from reinlog.journal import SpendKey, Spent, Tally, daily, open_store
from reinlog.migration import _copier

TALLY = Tally("running", "", 0, None)
CLAIM = {"user": None, "agent": None, "create": True, "wait": 0, "on_mail": lambda: None}
ODD = "a'; DROP TABLE events; -- %s ? :user \\ Đơn hàng 订单 😀"


@pytest.fixture(params=["sqlite", "postgres", "redis"])
def location(request, new_store, monkeypatch):
    monkeypatch.setenv("REINLOG_STORE", location := new_store(request.param))
    return location


@pytest.fixture
async def stores(location):
    """As two processes have them."""
    both = open_store(), open_store()
    await both[0].open()
    yield both
    for store in both:
        for lease, _ in list(store._leases.values()):
            await store.release(lease)
        await store.close()


def said(*numbers):
    return [UserMessage(f"{ODD}\0{n}", seq=n, at=n) for n in numbers]


async def finished(store, session_id, *, at=1, tally=None, **claim):
    lease = await store.claim(session_id, **CLAIM | claim)
    await store.append(lease, [UserMessage("a", seq=1, at=at)], tally or TALLY._replace(status="success"))
    await store.release(lease)


async def ids(store, **query):
    return [info.session_id for info in await store.sessions(**{"limit": 50} | query)]


async def test_appends_can_be_repeated_and_count_once(stores):
    store, other = stores
    key, big = SpendKey("2027-01-01", ODD, "m", "", 1), 2**60 + 1
    first, second = (
        TALLY._replace(
            turns=n, cost_usd=Decimal("0.1") * n, spent=[(seq, key, Spent(True, big)) for seq in range(1, n + 1)]
        )
        for n in (1, 2)
    )
    lease = await store.claim(ODD, **CLAIM)
    for events, tally in [(said(1), first), (said(1, 2), second), (said(1, 2), second), (said(1), first)]:
        await store.append(lease, events, tally)
    assert (await other.events(ODD), await other.events(ODD, after=1), await other.events(ODD, limit=1)) == (
        said(1, 2),
        said(2),
        said(1),
    )
    assert (await other.spend(), await other.spend(since="2027-01-02")) == ([(key, Spent(2, 2 * big))], [])
    assert ((info := await other.session(ODD)).turns, info.cost_usd, info.status) == (2, Decimal("0.2"), "running")


async def test_a_long_journal_is_read_whole(stores):
    await stores[0].append(await stores[0].claim("s", **CLAIM), events := said(*range(1, 1201)), TALLY)
    assert (await stores[1].events("s"), await stores[1].events("s", after=100, limit=500)) == (events, events[100:600])


async def test_one_owner_at_a_time_and_a_fence_after_an_eviction(stores):
    store, other = stores
    lease = await store.claim("s", **CLAIM)
    child = await store.claim("c", **CLAIM, parent=lease)
    await store.post("s", UserMessage("kept"))
    for claimer in stores:
        with pytest.raises(SessionBusyError):
            await claimer.claim("s", **CLAIM)
    await other.evict("s")
    taken = await other.claim("s", **CLAIM)
    await other.claim("c", **CLAIM, parent=taken)
    for stale in (
        store.append(lease, said(1), TALLY),
        store.append(child, said(1), TALLY),
        store.claim("d", **CLAIM, parent=lease),
    ):
        with pytest.raises(StaleOwnerError):
            await stale
    await store.drop_mail(lease, 10**9)
    await store.release(lease)
    assert (await other.events("s"), len(await other.inbox("s")), (await store.session("s")).status) == (
        [],
        1,
        "running",
    )


async def test_a_killed_owners_session_is_free(stores):
    script = """import asyncio, reinlog.journal
async def main():
    store = reinlog.journal.open_store()
    await store.claim("s", user=None, agent=None, create=True, wait=0, on_mail=print)
    print(flush=True)
    await asyncio.sleep(60)
asyncio.run(main())"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        assert (await stores[0].session("s")).status == "running"
        owner.kill()
    await stores[0].release(await stores[0].claim("s", **CLAIM | {"wait": 5}))
    assert (await stores[1].session("s")).status == "interrupted"


async def test_a_cancelled_claim_leaves_no_owner(stores):
    await finished(stores[0], "s")
    claiming = asyncio.create_task(stores[0].claim("s", **CLAIM))
    await asyncio.sleep(0)
    if not claiming.cancel():
        await stores[0].release(claiming.result())
    await asyncio.wait([claiming])
    assert (await stores[1].claim("s", **CLAIM)).session_id == "s"


async def test_a_session_is_refused_to_another_user_and_a_child_to_all_but_its_parent(stores):
    store = stores[0]
    lease = await store.claim("s", **CLAIM | {"user": "an"})
    await finished(store, "c", parent=lease, user="an")
    await store.release(lease)
    for words, attempt in [
        ("another user", store.claim("s", **CLAIM)),
        ("is a child of 's'", store.claim("c", **CLAIM | {"user": "an"})),
        ("is a child of 's'", store.delete("c")),
        *(
            ("no session 'x'", call)
            for call in (
                store.claim("x", **CLAIM | {"create": False}),
                store.events("x"),
                store.session("x"),
                store.post("x", *said(1)),
                store.delete("x"),
            )
        ),
    ]:
        with pytest.raises(SessionError, match=words):
            await attempt
    await store.delete("s")
    assert await _copier(store).summaries() == []


async def test_mail_rings_the_owner_and_goes_with_the_append_that_takes_it(stores):
    store, other = stores
    for _ in range(2):
        await other.create("s", user=None, agent="a", mail=said(1), blobs=[])
    rung = []
    lease = await store.claim("s", **CLAIM | {"on_mail": lambda: rung.append(1)})
    await other.post("s", *said(2, 3))
    await until(lambda: rung)
    numbers, mail = zip(*await store.inbox("s"), strict=True)
    assert (list(mail), await store.with_mail()) == (said(1, 2, 3), ["s"])
    await store.append(lease, said(1), TALLY, mail_upto=numbers[1])
    assert await other.inbox("s") == [(numbers[2], mail[2])]
    await store.drop_mail(lease, numbers[2])
    assert await other.with_mail() == []
    await other.post("s", *said(4))
    assert (await other.inbox("s"))[0][0] > numbers[2]


async def test_content_is_read_only_by_sessions_that_have_it_and_outlives_its_source(stores):
    store, data = stores[0], bytes(range(256)) * 4000
    mine, fork = await store.claim("mine", **CLAIM), await store.claim("fork", **CLAIM)
    digest = await store.put_blob(mine, data)
    with pytest.raises(StoreError, match="no stored content"):
        await store.get_blob("fork", digest)
    await store.share_blobs(fork, "mine", [digest])
    await store.release(mine)
    await store.delete("mine")
    assert await stores[1].get_blob("fork", digest) == data


async def test_lists_and_deletions(stores):
    store, other = stores
    await finished(store, "old", user="an", tally=Tally("success", "Đơn hàng 100%", 1, None))
    await finished(store, "waits", tally=TALLY._replace(status="requires_action"), agent="night")
    await finished(store, "new", at=9, user="binh")
    running = await store.claim("runs", **CLAIM | {"user": "binh"})
    assert (await ids(other), await ids(other, limit=1, before="new")) == (["runs", "new", "waits", "old"], ["waits"])
    assert [await ids(other, search=words) for words in ("don hang", "%", "night", ODD)] == [
        ["old"],
        ["old"],
        ["waits"],
        [],
    ]
    assert (await ids(other, user="an"), await ids(other, status="requires")) == (["old"], ["waits"])
    for attempt in (other.delete("runs"), other.delete_user("binh")):
        with pytest.raises(SessionBusyError, match="'runs' is running"):
            await attempt
    assert (await other.prune(5), await ids(other)) == (1, ["runs", "new", "waits"])
    await store.link_memory(running, "origin", "postgresql://host/memory")
    await store.release(running)
    assert (await other.delete_user("binh"), await ids(other)) == (2, ["waits"])
    pending = await other.erasures()
    assert pending == [("origin", "postgresql://host/memory")]
    await other.erased(pending)
    assert await other.erasures() == []


async def test_an_expired_session_starts_afresh_unless_it_waits_for_a_person(stores):
    store, past = stores[0], int(time.time() * 1000) - 1
    for name, status in (("waits", "requires_action"), ("over", "success")):
        await finished(store, name, tally=TALLY._replace(status=status, expires_at=past))
    await store.claim("over", **CLAIM | {"user": "somebody else"})
    assert (await store.events("over"), len(await store.events("waits"))) == ([], 1)


async def test_mail_counts_as_a_use_so_it_is_not_deleted_unread(stores):
    store = stores[0]
    lease = await store.claim("s", **CLAIM)
    long_ago = int(time.time() * 1000) - 60_000
    tally = TALLY._replace(status="success", expires_at=long_ago + 30_000)
    await store.append(lease, [UserMessage("a", seq=1, at=long_ago)], tally)
    await store.post("s", UserMessage("b"))
    await store.release(lease)
    assert await store.prune(long_ago + 1) == 0
    await store.claim("s", **CLAIM)
    assert (len(await store.events("s")), len(await store.inbox("s"))) == (1, 1)


@pytest.mark.parametrize(("limit", "value"), [("MOST_MAIL", 2), ("MOST_MAIL_CHARACTERS", 4)])
async def test_a_full_inbox_refuses_a_message_and_still_takes_a_cancel(stores, limit, value, monkeypatch):
    monkeypatch.setattr(f"reinlog.journal.leases.{limit}", value)
    await stores[0].create("s", user=None, agent=None, mail=[UserMessage("ab")], blobs=[])
    await stores[0].post("s", UserMessage("cd"))
    with pytest.raises(SessionBusyError, match="is full"):
        await stores[1].post("s", UserMessage("e"))
    await stores[1].post("s", CancelRequested(0))
    assert len(await stores[0].inbox("s")) == 3


async def test_a_search_goes_on_past_what_one_step_reads(stores, monkeypatch):
    monkeypatch.setattr("reinlog.journal.redis._SEARCHED_PER_STEP", 3)
    for n in range(9):
        await finished(stores[0], f"s{n}", tally=TALLY._replace(status="success", title="Hóa đơn (%)" * (n % 4 == 0)))
    first = await stores[1].sessions(limit=2, search="hoa don (%")
    rest = await stores[1].sessions(limit=2, search="hoa don (%", before=first[-1].session_id)
    assert [info.session_id for info in first + rest] == ["s8", "s4", "s0"]


async def test_racing_holds_never_pass_a_daily_cap(stores):
    leases = [(store, await store.claim(f"s{n}", **CLAIM)) for n, store in enumerate(stores * 10)]
    held = await asyncio.gather(*(store.hold(lease, "night > helper", 10, {"night": 75}) for store, lease in leases))
    (store, lease), (_, idle) = leases[held.index(True)], leases[held.index(False)]
    assert (sum(held), await store.daily_use(idle, "night"), await store.daily_use(idle, "nigh")) == (
        7,
        (70, True),
        (0, False),
    )
    spent = [(1, SpendKey(daily.today(), "night > helper", "m", "", 1), Spent(1, 3))]
    await store.append(lease, said(1), TALLY._replace(spent=spent, ends_hold=True))
    assert (await store.daily_use(idle, "helper")).used == 63


def test_processes_that_start_at_once_share_a_new_store_and_one_session(location, cli):
    script = """import reinlog, reinlog.testing
agent = reinlog.Agent(reinlog.testing.ScriptedModel(lambda request: "ok"))
for n in range(5):
    assert (result := agent.run_sync("go", session_id="s")).subtype == "success", result.errors
"""
    processes = [subprocess.Popen([sys.executable, "-W", "error", "-c", script]) for _ in range(4)]
    assert [process.wait() for process in processes] == [0] * 4
    assert '"turns":20' in cli("sessions", "--json").stdout


async def test_an_agent_waits_for_approval_resumes_forks_and_replays(location, make_agent):
    paid = []
    tools = [lookup, tool(lambda: paid.append(1), name="pay"), make_agent(name="helper")]
    script = [use("lookup", key="a"), use("helper", prompt="look"), "seen", use("pay"), Say("Xong."), "Again."]
    agent = make_agent(*script, tools=tools, permissions={"ask": ["pay"]}, max_daily_usd=5)
    assert (await agent.run("go", session_id="s")).subtype == "requires_action"
    elsewhere = make_agent(tools=tools, permissions={"ask": ["pay"]}, max_daily_usd=5)
    await elsewhere.approve("s")
    assert ((await elsewhere.run(session_id="s")).result, paid, await difference(agent)) == ("Xong.", [1], "")
    assert (await agent.run("more", session_id=await agent.fork("s", at=2))).result == "Again."


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
async def test_deleting_a_session_erases_its_memories_in_another_store(
    location, kind, new_store, make_agent, make_memory
):
    memory = make_memory(store=new_store(kind))
    agent = make_agent("Noted.", memory=memory)
    await agent.run("My address is 12 Lê Lợi.", session_id="s", user="an")
    assert await found(memory.for_user("an"), "address")
    await agent.delete("s")
    assert await found(memory.for_user("an"), "address") == []
