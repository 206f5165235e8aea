"""Owning a session for the length of one run, at the top or as a child."""

import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from reinlog import events as ev
from reinlog.budget.account import Account
from reinlog.errors import StoreError
from reinlog.journal import LINEAGE, Store
from reinlog.loop import notices
from reinlog.loop.children import Assignment, Children
from reinlog.loop.inbox import Mailbox
from reinlog.loop.intake import Blocked
from reinlog.loop.recent import recent
from reinlog.loop.reports import report_on
from reinlog.loop.run import Restart, Run
from reinlog.loop.session import Listener, Session
from reinlog.loop.setup import Setup
from reinlog.loop.state import State
from reinlog.loop.verdict import failure
from reinlog.memory.erasure import erase_orphans
from reinlog.text import Redactor
from reinlog.tools.attachments import Prepared


@asynccontextmanager
async def _own(
    setup: Setup,
    store: Store,
    session_id: str,
    *,
    user: str | None,
    create: bool,
    listener: Listener | None,
    asked_ns: int,
    parent: Session | None = None,
) -> AsyncIterator[tuple[Session, Mailbox]]:
    name, mailbox = setup.settings.name, Mailbox(store, session_id, asked_ns)
    wait, above = setup.settings.busy_timeout, parent.lease if parent else None
    lease = await store.claim(
        session_id, user=user, agent=name, create=create, wait=wait, on_mail=mailbox.ring, parent=above
    )
    try:
        state, context = await recent.load(store, session_id)
        tracing = setup.tracing
        with tracing.watch(session_id, name, setup.definition, listener) if tracing else nullcontext(listener) as told:
            session = Session(store, lease, state, setup.redact, told)
            session.context = context
            yield session, mailbox
        if session.is_saved and not parent:
            recent.keep(store, session_id, state, session.context)
    finally:
        mailbox.close()
        with suppress(StoreError):  # the store tries again by itself
            await store.release(lease)


@asynccontextmanager
async def completed_run(
    setup: Setup,
    store: Store,
    session_id: str,
    message: list[Prepared] | None,
    *,
    user: str | None,
    deps: Any,
    listener: Listener | None,
    asked_ns: int,
) -> AsyncIterator[tuple[State, ev.RunEnded]]:
    """Without a message, go on with the session's unfinished prompt. Raises Blocked.

    After the block, the session's next run may change the state.
    """
    owning = _own(setup, store, session_id, user=user, create=bool(message), listener=listener, asked_ns=asked_ns)
    async with owning as (session, mailbox):
        with suppress(StoreError):  # the claim may have deleted expired sessions; a later run tries again
            await erase_orphans(store)
        session.ttl_ms, session.lineage = setup.ttl_ms, setup.settings.name or ""
        account = Account(session.state.ledger, setup.caps, setup.max_turns)
        account.open(session_id, session.lineage, session, None)
        run = Run(session, setup, account, mailbox, deps, partial(_run_child, mailbox))
        yield session.state, await run.run(message, user)


async def _run_child(
    root: Mailbox, children: Children, start: ev.ChildStarted, assignment: Assignment, *, only_approved: bool = False
) -> ev.ChildEnded:
    """Its report is recorded however it ends, so that the parent's ledger is whole."""
    parent, setup, user = children.session, assignment.setup, children.session.state.start.user
    listener = (tell := parent.listener) and (lambda event: tell(ev.FromChild(start.child, start.name, event)))
    owning = _own(
        setup,
        parent.store,
        start.child,
        user=user,
        create=True,
        listener=listener,
        asked_ns=time.time_ns(),
        parent=parent,
    )
    async with owning as (session, mailbox):
        session.work_for(parent.root_id, start)
        mailbox.root = root
        session.lineage = parent.lineage + f"{LINEAGE}{start.name}" * (start.role == "subagent")
        account = Account(session.state.ledger, setup.caps, setup.max_turns)
        account.open(start.child, setup.settings.name or "", session, children.account)
        only_approved |= assignment.only_approved
        run_child = partial(_run_child, root, only_approved=only_approved)
        run, ending = Run(session, setup, account, mailbox, children.deps, run_child), None
        try:
            if only_approved:
                if not session.state.is_finished:
                    await run.run_approved()
            elif session.state.prompt.seq:
                ending = await run.run(None, user)
            else:
                ending = await run.run(assignment.message, user, opening(parent.state, start, assignment))
        except Blocked as blocked:
            ending = failure(str(blocked), final=True)
        except Restart:
            pass  # raised on, it would cut off the calls of the other children
        finally:
            parent.record(report := report_on(start.child, session.state, ending))
            children.account.close_child(start.child)
        return report


def opening(parent: State, start: ev.ChildStarted, assignment: Assignment) -> list[ev.JournalEvent]:
    """What follows a child's message."""
    done, unresolved = [*parent.prompt.repeatable, *assignment.done], parent.unresolved.copy()
    if start.role == "critic":
        return []
    brief = "\n\n".join(filter(None, (assignment.brief, notices.already_done(done))))
    events: list[ev.JournalEvent] = [ev.Inherited(done, unresolved)] if done or unresolved else []
    return [*events, notices.notice("brief", brief)] if brief else events


async def record_failure(store: Store, session_id: str, user: str | None, error: str) -> None:
    """For a run that could not start, and has no caller to raise to. The session's mail stays for the next."""
    lease = await store.claim(session_id, user=user, agent=None, create=False, wait=0, on_mail=lambda: None)
    try:
        session = Session(store, lease, State(await store.events(session_id)), Redactor(), None)
        if not session.state.seq:
            session.record(ev.SessionStarted(os.urandom(16).hex(), user, (await store.session(session_id)).agent))
        session.record(
            ev.RunEnded("error_during_execution", None, (error,), final=session.state.is_finished, outage=True)
        )
        await session.commit()
    finally:
        await store.release(lease)
