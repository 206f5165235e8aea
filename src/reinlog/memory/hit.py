"""A stored item, as a search or a listing returns it."""

from typing import Literal

from msgspec import Struct

from reinlog.events import Json

Kind = Literal["fact", "turn", "document", "lesson"]


class Hit(Struct, gc=False):
    id: str
    text: str
    kind: Kind
    metadata: Json
    private: bool  # it is one user's, not shared knowledge
    replaced_at: int | None = None  # Unix time in milliseconds
    score: float = 0

    @property
    def citation(self) -> str:
        """Where it came from, such as "docs/returns.pdf, page 3"."""
        data = self.metadata
        places = [f"{name} {data[name]}" for name in ("page", "record", "session") if name in data]
        parts = [data.get("source"), data.get("section"), *places, data.get("speaker"), str(data.get("time", ""))[:10]]
        return ", ".join(str(part) for part in parts if part) or self.kind
