"""Starting a session from a step of another. The events are copied, so nothing that happens to either affects both."""

import os
from collections.abc import Iterable, Iterator

from reinlog import events as ev
from reinlog.errors import SessionError
from reinlog.journal import Store
from reinlog.loop.session import Session
from reinlog.loop.state import State
from reinlog.text import Redactor


def blobs_in(events: Iterable[ev.JournalEvent]) -> Iterator[str]:
    for event in events:
        if isinstance(event, (ev.UserMessage, ev.ToolFinished)):
            yield from (media.blob for media in event.media if media.blob)
        if isinstance(event, ev.ToolFinished) and event.blob:
            yield event.blob
        if isinstance(event, ev.GenerationStarted):
            yield from event.imported


def _up_to(events: list[ev.JournalEvent], step: int) -> list[ev.JournalEvent]:
    """Through that step's reply and the results of its calls. Step 0 is the first prompt."""
    state = State()
    total = sum(isinstance(event, ev.ModelReplied) for event in events)
    if not 0 <= step <= total:
        raise SessionError(
            f"The session has steps 1 to {total}, so there is no step {step}. Step 0 is its first prompt."
        )
    for count, event in enumerate(events, 1):
        state.apply(event)
        if state.steps == step and state.prompt.seq and not state.open:
            # With what hooks added to the prompt or the results.
            while (
                count < len(events) and isinstance(following := events[count], ev.Notice) and following.kind == "hook"
            ):
                count += 1
            return events[:count]
    if state.open:
        # They may yet run in the original, and must not run in both.
        raise SessionError(f"Step {step} has calls without results. Finish them, or fork at step {step - 1}.")
    return events


async def fork_session(store: Store, source_id: str, step: int, new_id: str) -> None:
    source, events = await store.session(source_id), _up_to(await store.events(source_id), step)
    lease = await store.claim(new_id, user=source.user, agent=source.agent, create=True, wait=0, on_mail=lambda: None)
    try:
        if await store.events(new_id):
            raise SessionError(f"There is already a session {new_id!r}.")
        await store.share_blobs(lease, source_id, set(blobs_in(events)))
        session = Session(store, lease, State(), Redactor(), None)
        session.adopt(events)
        session.record(ev.Forked(source_id, step, os.urandom(16).hex()))
        await session.commit()
    finally:
        await store.release(lease)
