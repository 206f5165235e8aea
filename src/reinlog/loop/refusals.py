"""Putting a note in the place of what a provider refuses, so that one block cannot end a session for good."""

from reinlog.events import GenerationStarted, RunEnded, ToolFinished, UserMessage
from reinlog.loop.context import Context
from reinlog.loop.history import Item
from reinlog.loop.session import Session
from reinlog.loop.verdict import failure
from reinlog.models.faults import ModelFault


class Refusals:
    def __init__(self, session: Session) -> None:
        self._session, self._state = session, session.state
        self._on_trial: tuple[int, ...] = ()

    def accepted(self) -> None:
        self._on_trial = ()

    def withhold_unseen(self) -> None:
        """After a refusal: what led to it would be refused again with every later prompt."""
        if seqs := tuple(item.seq for item in self._state.history.unseen()):
            self._session.record(GenerationStarted("refused", withheld=seqs))

    def shed_media(self) -> bool:
        """For a request of too many bytes: first what the model has already seen."""
        history = self._state.history
        seen = history.items[: len(history.items) - len(history.unseen())]
        return self._withhold_media(seen) or self._withhold_media(history.items)

    def withhold(self, fault: ModelFault, context: Context) -> RunEnded | None:
        history, index = self._state.history, fault.message_index
        blamed = [history.unseen(), history.items] if index is None else [context.sources_of(index)]
        if any(self._withhold_media(items) for items in blamed):
            return None
        items = [item for item in blamed[0] if item.seq not in history.withheld]
        if index is None or not items:
            return self.try_without_leftovers(fault)
        # The user's words go last, and without them there is no task to go on with.
        others = tuple(item.seq for item in items if item.seq != self._state.prompt.seq)
        self._session.record(GenerationStarted("refused", withheld=others or (items[0].seq,)))
        return None if others else failure(fault.message, final=True)

    def _withhold_media(self, items: list[Item]) -> bool:
        with_media = (item.seq for item in items if isinstance(item, (UserMessage, ToolFinished)) and item.media)
        if seqs := tuple(seq for seq in with_media if seq not in self._state.history.withheld_media):
            self._session.record(GenerationStarted("refused", withheld_media=seqs))
        return bool(seqs)

    def try_without_leftovers(self, fault: ModelFault) -> RunEnded | None:
        """A refusal that blames nothing may be about what an earlier prompt left unanswered. Trying costs nothing."""
        history = self._state.history
        if self._on_trial:
            self._session.record(GenerationStarted("refused", restored=self._on_trial))
            return failure(fault.message)
        earlier = (item.seq for item in history.unseen() if item.seq < self._state.prompt.seq)
        self._on_trial = tuple(seq for seq in earlier if seq not in history.withheld)
        if not self._on_trial:
            return failure(fault.message)
        self._session.record(GenerationStarted("refused", withheld=self._on_trial))
        return None
