"""A run's use of long-term memory: recalling for each message, and indexing the exchange afterwards."""

from collections.abc import Iterator
from datetime import datetime

from reinlog import events as ev
from reinlog.budget.account import Account
from reinlog.budget.meter import Meter
from reinlog.loop.session import Session
from reinlog.memory import Hit, Memory
from reinlog.memory.memory import InRun
from reinlog.memory.wording import within
from reinlog.text import head_and_tail

_MOST_RECALLED = 6
_TASK_CHARACTERS = 500
_INDEXED_CHARACTERS = 20_000  # of one message


class Recollection:
    def __init__(self, session: Session, account: Account, memory: Memory) -> None:
        self._session, self._state, self._memory = session, session.state, memory
        self._meter = Meter(account, self._charge)

    async def link(self) -> None:
        session = self._session
        await session.store.link_memory(session.lease, self._state.start.nonce, str(self._memory.options.location))

    def view(self) -> Memory:
        state = self._state
        return self._memory.for_user(
            state.start.user, InRun(self._meter, state.start.nonce, state.prompt.seq, self._session.redact)
        )

    async def _charge(self, event: ev.EmbeddingCharged) -> None:
        self._session.record(event)
        await self._session.commit()

    async def recall(self) -> ev.Recalled:
        """Of the best items, those that the context does not hold yet."""
        history, message = self._state.history, "\n".join(self._state.prompt.unrecalled)
        if not self._memory.recall_tokens or not message.strip():
            return ev.Recalled()
        await self._session.commit()  # the message is safe before anything slow
        hits, problem = await self.view().recall(message, _MOST_RECALLED, history.summarised_before)
        seen = {key for keys in history.recalled.values() for key in keys}
        text, shown = within(self._memory.recall_tokens, [hit for hit in hits if _key(hit) not in seen])
        return ev.Recalled(self._session.redact(text), tuple(map(_key, shown)), self._session.redact(problem))

    async def index(self, ending: ev.RunEnded) -> None:
        """Before the ending is recorded, so that a resume after a crash does it again. Ids make that harmless."""
        view = self.view()
        if view.is_writable and not self._asked_to_forget():
            await self._session.commit()
            # A child's messages are a model's words, not the user's.
            turns = () if self._session.as_child else self._turns(ending)
            await view.add_many([*turns, *self._lessons(ending)])

    def _asked_to_forget(self) -> bool:
        """Such an exchange mostly repeats what is to be forgotten."""
        return any(call.name == "Forget" for call in self._state.done())

    def _lessons(self, ending: ev.RunEnded) -> Iterator[ev.Json]:
        """With the task, by which they are found again."""
        state, checks = self._state, self._state.prompt.checks
        lessons = dict.fromkeys(check.lesson or check.reason for check in checks if not check.passed)
        if ending.subtype == "success" and (text := " ".join(filter(None, lessons))):
            task = head_and_tail(state.prompt.message.text, _TASK_CHARACTERS)
            lesson_id = f"{state.start.nonce[:10]}-{state.prompt.seq}-lesson"
            yield {"id": lesson_id, "kind": "lesson", "text": f"Task: {task}\nLesson: {text}"[:_INDEXED_CHARACTERS]}

    def _turns(self, ending: ev.RunEnded) -> Iterator[ev.Json]:
        from reinlog.memory.documents.passages import split

        state, answer = self._state, self._state.prompt.last_reply
        messages = (item for item in state.history.items if isinstance(item, ev.UserMessage))
        said = [("user", item.text, item.seq, item.at) for item in messages if item.seq >= state.prompt.seq]
        if ending.subtype == "success" and ending.result and answer:
            said.append(("assistant", ending.result, answer.seq, answer.at))
        for speaker, text, seq, at in said:
            time = datetime.fromtimestamp(at / 1000).astimezone().isoformat(timespec="seconds")
            for number, part in enumerate(split(head_and_tail(text, _INDEXED_CHARACTERS))):
                turn_id = f"{state.start.nonce[:10]}-{seq}-{number}"
                yield {"id": turn_id, "text": part, "speaker": speaker, "session": self._session.id, "time": time}


def _key(hit: Hit) -> str:
    """By what it says, so that an item which has changed is recalled anew, and a repeat of one is not."""
    from reinlog.memory.drafts import digest_of

    return f"{digest_of(hit.text) % (1 << 48):x}"
