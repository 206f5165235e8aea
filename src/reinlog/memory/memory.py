"""Long-term memory as its users see it. Its heavy imports wait until one is made."""

import asyncio
import copy
import os
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Self

from msgspec import Meta

from reinlog.budget.given import DEFAULT_CAP
from reinlog.budget.meter import Meter
from reinlog.budget.money import Dollars
from reinlog.checks import check_id, convert_setting, duration_ms, require_extra
from reinlog.errors import ConfigError, EmbeddingError, VectorsError
from reinlog.events import Json
from reinlog.memory.hit import Hit
from reinlog.memory.options import AUTO, Options
from reinlog.memory.shelf import SHARED, Head, Space
from reinlog.memory.shelf.values import owner_of, user_of
from reinlog.text import composed, head_and_tail

if TYPE_CHECKING:
    from reinlog.memory.documents.folder import Added
    from reinlog.memory.searching import Question
    from reinlog.memory.writing import Writer

_QUERY_CHARACTERS = 2_000
_PACKAGES = ("numpy", "Stemmer", "onnxruntime", "semantic_text_splitter")


@dataclass
class InRun:
    """What a run adds to its view of a memory."""

    meter: Meter
    origin: str
    prompt: int
    redact: Callable[[str], str]


class Memory:
    """Facts, conversations and documents in one namespace: shared knowledge, and a private part for each user.

    The settings are listed in docs/memory.md.
    """

    def __init__(
        self,
        store: str | os.PathLike[str] | None = None,
        namespace: str = "default",
        *,
        embedder: str | None = AUTO,
        vectors: str = AUTO,
        recall_tokens: int = 1_200,
        anonymous: bool = True,
        base_url: str | None = None,
        api_key: str | None = None,
        headers: dict[str, str] | None = None,
        prices: dict[str, dict[str, Dollars]] | None = None,
        max_budget_usd: Dollars | None = DEFAULT_CAP,
    ) -> None:
        require_extra("memory", *_PACKAGES)
        from reinlog.memory.engine import Engine

        self.namespace = composed(check_id("namespace", convert_setting("namespace", namespace, str)) or "")
        self.recall_tokens: int = convert_setting("recall_tokens", recall_tokens, Annotated[int, Meta(ge=0)])
        self.anonymous: bool = convert_setting("anonymous", anonymous, bool)
        endpoint = {"base_url": base_url, "api_key": api_key, "headers": headers}
        self.options = Options(store, embedder, vectors, endpoint, prices, max_budget_usd)  # for reinlog's own layers
        self.engine = Engine(self.options)  # likewise
        self._own: Space | None = Space(self.namespace, SHARED)
        self._run: InRun | None = None

    def __repr__(self) -> str:
        return f"<Memory {self.namespace!r}>"

    def for_user(self, user: str | None, run: InRun | None = None) -> "Memory":
        """A view that searches shared knowledge beside this user's private memory, and changes only the latter."""
        view = copy.copy(self)
        has_own = check_id("user", user) is not None or self.anonymous
        view._own, view._run = Space(self.namespace, owner_of(user)) if has_own else None, run
        return view

    @property
    def is_writable(self) -> bool:
        return self._own is not None

    @property
    def space(self) -> Space:
        if self._own is None:
            raise ConfigError("This run has no user, so it has no private memory.")
        return self._own

    def meter(self) -> Meter:
        return self._run.meter if self._run else self.engine.own_meter()

    def writer(self) -> "Writer":
        from reinlog.memory.writing import Writer

        return Writer(self.engine, self.meter(), is_in_run=self._run is not None)

    async def add(self, text: str, **fields: Any) -> str:
        """Add one item, and return its id. The fields are those of `add_many`."""
        return (await self.add_many([fields | {"text": text}]))[0]

    async def add_many(self, items: Iterable[Mapping[str, Any]]) -> list[str]:
        """Add items, and return their ids. An item with a known id takes that one's place.

        Each has `text`, and may have `id`, `source`, `speaker`, `session`, `time`, `kind`, `metadata`, `vector`
        and `replaces`. Any other key is metadata.
        """
        from reinlog.memory.drafts import Drafter

        space, run = self.space, self._run
        drafter = Drafter(run.origin, run.prompt, run.redact) if run else Drafter()
        drafts = await asyncio.to_thread(drafter.draft_all, items)
        await self.writer().write_all(self.namespace, {space.owner: drafts})
        return [draft.id for draft in drafts]

    async def add_files(
        self,
        *paths: str | os.PathLike[str],
        metadata: Json | None = None,
        progress: Callable[[int, int], object] | None = None,
    ) -> "Added":
        """Add documents, or bring a folder's up to date. `progress` gets the files done, and how many there are."""
        from reinlog.memory.documents.folder import add_files

        return await add_files(self.engine.shelf, self.writer(), self.space, paths, metadata or {}, progress)

    async def search(
        self,
        query: str = "",
        limit: int = 5,
        *,
        where: Json | None = None,
        vector: Sequence[float] | None = None,
        only_relevant: bool = False,
    ) -> list[Hit]:
        """The best items first. With `only_relevant`, perhaps none. A `vector` stands in for the query's embedding."""
        return await self._search(self._question(query, limit, where, vector, only_relevant), self.meter)

    def _question(
        self, query: str, limit: int, where: Json | None, vector: Sequence[float] | None, only_relevant: bool
    ) -> "Question":
        from reinlog.memory.arrays import to_unit_vector
        from reinlog.memory.search.filters import Filter
        from reinlog.memory.searching import Question

        if not isinstance(query, str) or (vector is None and not query.strip()):
            raise ConfigError("The query must be text that is not blank.")
        if not isinstance(limit, int) or not 1 <= limit <= 1000:
            raise ConfigError(f"limit must be from 1 to 1,000, not {limit!r}.")
        given, condition = None if vector is None else to_unit_vector(vector), None if where is None else Filter(where)
        query = composed(head_and_tail(self._run.redact(query) if self._run else query, _QUERY_CHARACTERS)).strip()
        return Question(query, given, limit, condition, only_relevant)

    async def search_or_match(
        self, query: str, limit: int, *, only_relevant: bool = False, where: Json | None = None
    ) -> list[Hit]:
        """For the model's tools."""
        return (await self._patiently(self._question(query, limit, where, None, only_relevant)))[0]

    async def recall(self, message: str, limit: int, since_prompt: int) -> tuple[list[Hit], str]:
        """For the loop: what is relevant, but for what the run's own context still holds; and any problem."""
        hidden = (self._run.origin, since_prompt) if self._run else None
        return await self._patiently(self._question(message, limit, None, None, True)._replace(hidden=hidden))

    async def _patiently(self, question: "Question") -> tuple[list[Hit], str]:
        """A run goes on by words alone when an embedder or a vector database is down, or the budget is spent."""
        try:
            return await self._search(question, self.meter, self.options.patience), ""
        except (EmbeddingError, VectorsError, TimeoutError) as error:
            problem = (
                f"Memory was searched by words alone. {str(error) or 'The embedder or the vector database is slow.'}"
            )
            return await self._search(question, None), problem

    async def _search(
        self, question: "Question", meter: Callable[[], Meter] | None, patience: float | None = None
    ) -> list[Hit]:
        from reinlog.memory.searching import search

        readable = list(dict.fromkeys(filter(None, (Space(self.namespace, SHARED), self._own))))
        return await search(self.engine, readable, question, meter, patience)

    async def _heads(self, all_users: bool = False) -> dict[Space, Head]:
        if all_users and self.space.owner != SHARED:
            raise ConfigError("Give one user or all users, not both.")
        return await self.engine.shelf.heads(self.namespace, None if all_users else self.space.owner)

    async def items(self, *, where: Json | None = None, source: str | None = None) -> AsyncIterator[Hit]:
        """The current items, in the order in which they were added."""
        from reinlog.memory.searching import hit_of
        from reinlog.memory.selection import Selection

        async for page in Selection(self.engine.shelf, where, source).pages(await self._heads()):
            for stored in page:
                if stored.replaced_at is None:
                    yield hit_of(stored, self.space)

    async def history(self, item_id: str) -> list[Hit]:
        """Every version of an item, the current one last."""
        from reinlog.memory.searching import hit_of

        head = await self.engine.shelf.head(self.space)
        versions = await self.engine.shelf.versions(head, composed(str(item_id))) if head else []
        return [hit_of(stored, self.space) for stored in versions]

    async def export(self, *, all_users: bool = False) -> AsyncIterator[Json]:
        """Every item with its history, as `add_many` takes them. With `all_users`, private ones name their `user`."""
        from reinlog.memory.selection import exported

        async for item in exported(self.engine.shelf, await self._heads(all_users), with_users=all_users):
            yield item

    async def delete(
        self,
        ids: str | Iterable[str] | None = None,
        *,
        source: str | None = None,
        older_than: str | float | None = None,
        where: Json | None = None,
        all_users: bool = False,
    ) -> int:
        """Delete items by id, or those that meet all the conditions, with their history. Says how many."""
        from reinlog.memory.selection import Selection

        if (ids is None) == (source is None and older_than is None and not where):
            raise ConfigError("Give ids, or else source, older_than or where. To delete everything, use clear().")
        shelf, heads = self.engine.shelf, await self._heads(all_users)
        if ids is None:
            before = None if older_than is None else int(time.time() * 1000) - duration_ms("older_than", older_than)
            return await self._after_deleting(await Selection(shelf, where, source, before).delete(heads))
        named = ids if isinstance(ids, Iterable) and not isinstance(ids, str) else [ids]
        keys = [head.key for head in heads.values()]
        return await self._after_deleting(
            await shelf.forget(keys, [composed(str(one)) for one in named]) if keys else 0
        )

    async def clear(self, *, all_users: bool = False) -> int:
        """Delete all shared knowledge of this namespace; in a user's view, all of their private memory."""
        keys = [head.key for head in (await self._heads(all_users)).values()]
        return await self._after_deleting(await self.engine.shelf.erase_spaces(keys))

    async def _after_deleting(self, deleted: int) -> int:
        if deleted:
            await self.engine.shelf.scrub()
            await self.engine.send_vectors()
        return deleted

    async def users(self) -> list[str | None]:
        """Those who have a private memory in this namespace."""
        return [user_of(owner) for _, owner in await self.engine.shelf.heads(self.namespace) if owner != SHARED]

    async def reembed(self, progress: Callable[[int], object] = lambda done: None) -> int:
        """Switch the whole store to this `embedder` and `vectors`. If it is interrupted, call it again."""
        return await self.writer().reembed(progress)

    async def aclose(self) -> None:
        await self.engine.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()
