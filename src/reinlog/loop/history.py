"""The part of a session's state that the model's context is built from."""

from dataclasses import dataclass, field

from reinlog import events as ev
from reinlog.loop import replies

Item = ev.UserMessage | ev.Notice | ev.ModelReplied | ev.ToolFinished


@dataclass(slots=True)
class History:
    definition: ev.Definition | None = None
    generation: int = 0  # the event that started it
    model_since: int = 0
    routed_at: int = 0  # the event that last switched models, perhaps only to another endpoint
    items: list[Item] = field(default_factory=list)
    summary: str = ""
    summarised_before: int = 0
    notes: dict[str, str] = field(default_factory=dict)  # as they were at the last compaction
    recalled: dict[int, tuple[str, ...]] = field(default_factory=dict)  # by the event, while that is in the context
    clear_before: int = 0
    withheld: set[int] = field(default_factory=set)
    withheld_media: set[int] = field(default_factory=set)
    clips: dict[int, int] = field(default_factory=dict)  # characters shown of a result, by its event
    last_clip: int = 0
    window: int = 0

    def unseen(self) -> list[Item]:
        """What has come since the last reply."""
        for index in range(len(self.items), 0, -1):
            item = self.items[index - 1]
            if isinstance(item, ev.ModelReplied) and replies.sendable_content(item):
                return self.items[index:]
        return self.items

    def start_generation(self, event: ev.GenerationStarted, prompt_seq: int) -> None:
        self.generation = event.seq
        if event.definition:
            if not self.definition or self.definition.model != event.definition.model:
                self.model_since, self.window = event.seq, 0
                self.withheld_media.clear()  # another model may be able to see them
            self.definition = event.definition
        if event.summary is not None:
            self.summary, self.summarised_before = event.summary, event.keep_from
            self.recalled = {seq: keys for seq, keys in self.recalled.items() if seq >= event.keep_from}
            self.items = [item for item in self.items if item.seq >= event.keep_from or is_pinned(item, prompt_seq)]
        self.clear_before = max(self.clear_before, event.clear_before)
        self.withheld = (self.withheld | set(event.withheld)) - set(event.restored)
        self.withheld_media.update(event.withheld_media)
        self.window = event.window or self.window


def is_pinned(item: Item, prompt_seq: int) -> bool:
    """The user's own words for the task at hand are never summarised."""
    return isinstance(item, ev.UserMessage) and item.seq >= prompt_seq
