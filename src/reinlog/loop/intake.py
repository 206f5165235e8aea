"""What comes into a run from outside: its message, and its mail."""

from collections.abc import Sequence

from reinlog import events as ev
from reinlog.budget.money import to_dollars
from reinlog.loop.calls import Dispatcher
from reinlog.loop.hook_points import HookPoints
from reinlog.loop.inbox import Mailbox
from reinlog.loop.reports import lost_call, missing_reports
from reinlog.loop.session import Session
from reinlog.loop.setup import Setup
from reinlog.tools.attachments import Prepared


class Blocked(Exception):
    """A hook has refused the message, so no prompt was started."""


class Intake:
    def __init__(self, session: Session, setup: Setup, mailbox: Mailbox, hooks: HookPoints, calls: Dispatcher) -> None:
        self._session, self._state, self._setup = session, session.state, setup
        self._mailbox, self._hooks, self._calls = mailbox, hooks, calls
        self.wants_restart = False

    async def has_nothing_to_do(self) -> bool:
        """For a run without a message. Mail that can change nothing is cleared away."""
        state, mail = self._state, await self._mailbox.collect(has_work=False, everything=True)
        is_too_late = state.is_at_rest and bool(mail) and all(isinstance(item, ev.ToolAnswered) for _, item in mail)
        if not is_too_late and (not state.is_finished or any(isinstance(item, ev.UserMessage) for _, item in mail)):
            return False
        if mail:
            self._record([event for event in await self._read(mail) if isinstance(event, ev.ApprovalDecided)])
            await self._session.commit()
            await self._session.store.drop_mail(self._session.lease, mail[-1][0])
        return True

    async def open(self, message: list[Prepared] | None) -> None:
        """Start a prompt or resume one. Raises Blocked."""
        session, state = self._session, self._state
        own = await self._hooks.submit(ev.UserMessage(*await session.keep(message))) if message else []
        if isinstance(own, str):
            await session.commit()
            raise Blocked(own)
        reports = await missing_reports(session.store, state)
        mail = await self._mailbox.collect(has_work=not state.is_finished, everything=bool(message))
        asks_anew = any(isinstance(item, ev.UserMessage) and not item.mid_run for _, item in mail)
        is_new_prompt = bool(message) or state.is_finished or (asks_anew and state.is_at_rest)
        events = await self._read(mail) + own
        messages = [event for event in events if isinstance(event, ev.UserMessage)]
        for position, one in enumerate(messages):
            one.mid_run = position > 0 or not is_new_prompt
        if is_new_prompt and not messages:
            self._record([event for event in events if isinstance(event, ev.ApprovalDecided)])
            await session.commit()
            raise Blocked("The waiting message was blocked by a hook.")
        if is_new_prompt:  # decisions are about the prompt that this one ends, and a cancel is about its own message
            events.sort(
                key=lambda e: (bool(own) and isinstance(e, ev.CancelRequested)) - isinstance(e, ev.ApprovalDecided)
            )
        self._record([*lost_call(state), self._started(), *reports, *events])
        self.wants_restart = False

    def _started(self) -> ev.RunStarted:
        setup = self._setup
        prompt, session, daily = (None if pico is None else to_dollars(pico) for pico in setup.caps)
        window = setup.models.cascade[0].tariff.window
        return ev.RunStarted(prompt, session, daily, setup.max_turns, window, setup.origin)

    async def take_mail(self) -> bool:
        """Between two steps. Whether there was any for the journal."""
        events = [] if self._state.prompt.cancelled else await self._read(await self._mailbox.collect(has_work=True))
        for event in events:
            if isinstance(event, ev.UserMessage):
                event.mid_run = True
        self._record(events)
        return bool(events)

    async def _read(self, mail: list[tuple[int, ev.Mail]]) -> list[ev.JournalEvent]:
        """The caller must record these with nothing in between: the next commit takes them out of the inbox."""
        events: list[ev.JournalEvent] = []
        awaited = {call.call.id for call in self._state.handed_out()} if mail else set()
        for _, item in mail:
            if isinstance(item, ev.UserMessage):
                events += [] if isinstance(passed := await self._hooks.submit(item), str) else passed
            elif isinstance(item, ev.ToolAnswered):
                events += [await self._calls.result_of(item)] if item.call_id in awaited else []
                awaited.discard(item.call_id)
            elif isinstance(item, ev.RestartRequested):
                self.wants_restart = True
            elif not self._mailbox.is_stale(item):
                events.append(item)
        if mail:
            self._session.mail_taken = self._mailbox.taken = mail[-1][0]
        return events

    def _record(self, events: Sequence[ev.JournalEvent]) -> None:
        for event in events:
            self._session.record(event)
