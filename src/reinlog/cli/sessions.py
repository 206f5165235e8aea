"""The commands that read a session or post to its inbox."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from datetime import datetime
from typing import Annotated, TypeVar

from cyclopts import Parameter, validators

from reinlog.budget.money import format_dollars
from reinlog.checks import duration_ms
from reinlog.cli.audit import all_decisions, print_audit
from reinlog.cli.tables import print_table
from reinlog.cli.terminal import command_line, print_json, say
from reinlog.cli.transcript import print_transcript
from reinlog.errors import ConfigError, SessionError
from reinlog.insight.export import from_store
from reinlog.journal import Store, open_store
from reinlog.loop import inbox
from reinlog.memory import erasure
from reinlog.models.endpoint import read_environment, secrets_in
from reinlog.text import Redactor, one_line

T = TypeVar("T")
StoreFlag = Annotated[str | None, Parameter(help="Where sessions are kept; else REINLOG_STORE; else ./.reinlog/.")]


def with_store(location: str | None, work: Callable[[Store], Awaitable[T]]) -> T:
    async def run() -> T:
        store = open_store(location)
        try:
            return await work(store)
        finally:
            await store.close()

    return asyncio.run(run())


def sessions(
    *,
    limit: Annotated[int, Parameter(validator=validators.Number(gte=1, lt=2**63))] = 20,
    user: str | None = None,
    json: bool = False,
    store: StoreFlag = None,
) -> None:
    """List sessions, the newest first.

    Args:
        limit: How many, 20 by default.
        user: Only this user's.
        json: Print a JSON array.
    """
    found = with_store(store, lambda opened: opened.sessions(limit=limit, user=user))
    if json or not found:
        return print_json(found) if json else say("No sessions yet.")
    rows = [("SESSION", "UPDATED", "AGENT", "STATUS", "TURNS", "COST", "PROMPT")]
    for info in found:
        updated = f"{datetime.fromtimestamp(info.updated_at / 1000):%Y-%m-%d %H:%M}"
        facts = (info.agent or "-", info.status, str(info.turns), format_dollars(info.cost_usd))
        rows.append((info.session_id, updated, *facts, one_line(info.title, 40)))
    return print_table(rows, (0, 1, 2, 3, 6))


def show(
    session_id: str, /, *, full: bool = False, audit: bool = False, json: bool = False, store: StoreFlag = None
) -> None:
    """Print a session step by step.

    Args:
        session_id: The session.
        full: Do not shorten calls and results.
        audit: List every permission decision, with its reason.
        json: Print the journal or the decisions, one a line.
    """

    async def work(opened: Store) -> None:
        recording = await from_store(opened, session_id, with_content=False)
        if json:
            for record in all_decisions(recording) if audit else recording.events:
                print_json(record)
        elif audit:
            print_audit(all_decisions(recording))
        else:
            await print_transcript(opened, recording, full=full)

    with_store(store, work)


def approve(session_id: str, call_id: str | None = None, /, *, store: StoreFlag = None) -> None:
    """Let a waiting call run when the session is resumed.

    Args:
        session_id: The session.
        call_id: The call, if more than one waits.
    """
    decided = with_store(store, lambda opened: inbox.decide(opened, session_id, call_id, approved=True))
    say(f"Approved {decided}. To go on: {command_line('run', '--resume', session_id, store=store)}")


def deny(session_id: str, call_id: str | None = None, /, *, reason: str = "", store: StoreFlag = None) -> None:
    """Refuse a waiting call.

    Args:
        session_id: The session.
        call_id: The call, if more than one waits.
        reason: What to tell the model.
    """
    reason = Redactor(secrets_in(read_environment()))(reason)
    decided = with_store(store, lambda opened: inbox.decide(opened, session_id, call_id, approved=False, reason=reason))
    say(f"Denied {decided}. To go on: {command_line('run', '--resume', session_id, store=store)}")


def cancel(session_id: str, /, *, store: StoreFlag = None) -> None:
    """Interrupt a session that is running, in whichever process.

    Args:
        session_id: The session.
    """

    async def work(opened: Store) -> None:
        if (status := (await opened.session(session_id)).status) != "running":
            raise SessionError(f"Session {session_id!r} is not running: its status is {status}.")
        await inbox.cancel(opened, session_id)

    with_store(store, work)
    say(f"Asked session {session_id} to stop.")


def prune(
    session_id: str | None = None, /, *, older_than: str | None = None, user: str | None = None, store: StoreFlag = None
) -> None:
    """Delete sessions, with the content that only they used and the memories that came from them.

    Args:
        session_id: The one session to delete.
        older_than: An age, such as 7d or 12h. Sessions that are running or wait for a person are kept.
        user: All of this user's sessions, and their private memory.
    """
    if [session_id, older_than, user].count(None) != 2:
        raise ConfigError("Give a session, --older-than or --user.")

    async def work(opened: Store) -> str:
        if session_id is not None:
            await opened.delete(session_id)
        elif user is not None:
            count = await erasure.delete_user(opened, user)
        else:
            count = await opened.prune(int(time.time() * 1000) - duration_ms("--older-than", older_than or ""))
        await erasure.erase_orphans(opened)
        return f"session {session_id}" if session_id else f"{count:,} session{'s' * (count != 1)}"

    say(f"Deleted {with_store(store, work)}{f', and the private memory of {user}' * bool(user)}.")
