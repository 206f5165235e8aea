"""Taking a served session as far as it can go now. Doing so again is harmless, so a crash needs no other repair."""

import logging
from typing import TYPE_CHECKING

from reinlog import events as ev
from reinlog.errors import ConfigError, StoreError
from reinlog.loop.intake import Blocked
from reinlog.loop.ownership import completed_run, record_failure
from reinlog.loop.run import Restart
from reinlog.loop.setup import Setup
from reinlog.loop.state import State
from reinlog.server.records import Served
from reinlog.server.toolset import WORKER_TOOLS

if TYPE_CHECKING:
    from reinlog.server.services import Services

log = logging.getLogger("reinlog.server")


async def advance(services: "Services", session_id: str) -> bool:
    """Whether there is more to do at once."""
    store, records, state, is_stalled = services.store, services.records, None, False
    if (session := await records.get(Served, session_id)) is None or session.archived_at:
        return False
    try:
        if await store.inbox(session_id) or (await store.session(session_id)).status == "interrupted":
            if not session.is_running:
                await records.set(Served, session_id, is_running=True)
            state = await _run(services, session)
    except Restart:
        return True
    except Blocked:
        pass
    except ConfigError as error:
        log.warning("Session %s cannot run: %s", session_id, error)
        await record_failure(store, session_id, session.user, str(error))
        is_stalled = True
    try:
        return await _settle(services, session, state or State(await store.events(session_id)), is_stalled)
    finally:
        services.hub.announce(session_id)


async def _run(services: "Services", session: Served) -> State:
    def listen(event: ev.LiveEvent) -> None:
        services.metrics.observe(event)
        if not isinstance(event, ev.RunEnded):  # whoever hears of that must find the session's record up to date
            services.hub.publish(session.id, event)

    async with services.sessions.agent_of(session) as (agent, environment):
        if environment.is_self_hosted:
            await services.work.offer(session)  # a worker can be on its way while the model thinks
        await agent.prepare()
        if session.has_workspace and not (folder := services.workspaces.of(session.id)).is_dir():
            raise ConfigError(
                f"The session's workspace {folder} is missing. Restore it, or give every worker the same --workspaces."
            )
        setup = services.catalogue.setup_for(agent, session)
        if not session.has_workspace and not environment.is_self_hosted and _may_write(setup):
            await services.records.set(Served, session.id, has_workspace=True)
        async with completed_run(
            setup, services.store, session.id, None, user=session.user, deps=None, listener=listen, asked_ns=0
        ) as (state, ending):
            if not ending.seq:  # the store failed or the session was taken over, so this state is not the journal's
                raise StoreError(*ending.errors)
        return state  # which stays as it is, since a session is advanced by one task at a time


def _may_write(setup: Setup) -> bool:
    return any(not {"Bash", "Write", "Edit"}.isdisjoint(one.toolbox.by_name) for one in setup.tree())


async def _settle(services: "Services", session: Served, state: State, is_stalled: bool) -> bool:
    ending, handed_out = state.prompt.ending, [call.call.name for call in state.handed_out()]
    needs_worker = not is_stalled and not WORKER_TOOLS.isdisjoint(handed_out)
    is_with_worker = needs_worker and WORKER_TOOLS.issuperset(handed_out) and not state.pending()
    if needs_worker:
        await services.work.offer(session)
    if ending and ending.seq > session.notified and not is_with_worker:
        await services.webhooks.run_ended(session.id, ending)
    wakes = (await services.records.need(Served, session.id)).wakes
    has_mail = not is_stalled and bool(await services.store.inbox(session.id))

    def settle(record: Served) -> None:
        if record.wakes == wakes:  # or else input has come since the look at the inbox, and another run will follow
            record.is_running = has_mail or is_with_worker or (state.status == "running" and bool(state.seq))
            record.is_stalled = is_stalled
        record.bill, record.active_ms = state.ledger.session.as_bill(), state.duration_ms
        record.notified = ending.seq if ending else session.notified

    await services.records.change(Served, session.id, settle)
    return has_mail
