"""What a child session reports to its parent, read from the child's state."""

from contextlib import suppress

from reinlog import events as ev
from reinlog.errors import SessionError
from reinlog.journal import Store
from reinlog.loop.state import State


def report_on(child_id: str, state: State, ending: ev.RunEnded | None) -> ev.ChildEnded:
    cut = {one.call.name: key for key, one in state.open.items() if one.may_have_acted}
    return ev.ChildEnded(
        child_id,
        state.ledger.session.as_bill(),
        ending,
        state.done(),
        {name: _qualified(child_id, state, key) for name, key in (state.unresolved | cut).items()},
        sorted(_qualified(child_id, state, key) for key in state.resolved),
        [ev.PendingCall(_qualified(child_id, state, c.call_id), c.name, c.input, c.reason) for c in state.pending()],
        state.denials(),
        len(state.prompt.checks),
        state.prompt.halted,
    )


def _qualified(child_id: str, state: State, call_id: str) -> str:
    """Two sessions can use the same call id."""
    return f"{child_id}/{call_id}" if call_id in state.calls else call_id


def lost_call(state: State) -> list[ev.ModelFailed]:
    """Settles a call that was in flight when the process ended."""
    if (request := state.ledger.open) is None:
        return []
    message, worst = "The process ended before the reply was saved.", request.reserved_usd or ev.ZERO
    return [ev.ModelFailed("crash", message, lost=True, unconfirmed_usd=worst)]


async def child_state(store: Store, child_id: str) -> State:
    with suppress(SessionError):  # the process ended before the child's session was made
        return State(await store.events(child_id))
    return State()


async def missing_reports(store: Store, state: State) -> list[ev.ChildEnded]:
    """For the children that a crash cut off. What they spent must count before anything else is spent."""
    reports = []
    for child_id in [key for key, child in state.children.items() if child.is_running]:
        below = await child_state(store, child_id)
        owed: list[ev.JournalEvent] = [*lost_call(below), *await missing_reports(store, below)]
        for event in owed:
            below.apply(event)
        reports.append(report_on(child_id, below, None))
    return reports
