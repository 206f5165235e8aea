"""A run's right to spend: its own ledger and limits, within those of the runs above it.

A parent's ledger learns of a child's spend when the child reports. Until then its account asks the child's.
"""

import asyncio
import random
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Protocol

from reinlog.budget.ledger import Caps, Ledger, Room
from reinlog.budget.money import format_dollars, to_dollars, to_pico
from reinlog.budget.prices import Price
from reinlog.events import Bill, ModelRequested, RunEnded
from reinlog.journal import DailyUse

_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.5


class Want(NamedTuple):
    """A call to reserve for. With `hold_back`, one more must fit after it."""

    price: Price | None
    prompt_bound: int
    most: int = 0  # tokens of output
    least: int = 0
    hold_back: bool = False
    is_turn: bool = True


class Calendar(Protocol):
    """Where spend is counted across sessions."""

    async def daily_use(self, agent: str) -> DailyUse: ...

    async def hold(self, amount: int, caps: Mapping[str, int]) -> bool: ...


class _Load(NamedTuple):
    money: int = 0
    tokens: int = 0  # of models with no price
    turns: int = 0


_NOTHING = _Load()


class Account:
    def __init__(self, ledger: Ledger, caps: Caps, max_turns: int | None = None) -> None:
        self.ledger, self.caps, self.max_turns = ledger, caps, max_turns
        self.kept = 0  # picodollars that its children must leave for its last call
        self.one_at_a_time = asyncio.Lock()
        self._held = self._reported = _NOTHING
        self._line = [self]  # up to the root
        self._children: dict[str, Account] = {}
        self._settled = asyncio.Event()
        self._calendar: Calendar | None = None
        self._daily_caps: dict[str, int] = {}
        self._daily_rooms: list[Room] = []
        self._is_day_settling = False

    def open(self, session_id: str, agent: str, calendar: Calendar, parent: "Account | None") -> None:
        if parent:
            bill = parent.ledger.children.get(session_id) or Bill()
            self._reported = _Load(
                to_pico(bill.cost_usd) + to_pico(bill.unconfirmed_usd), bill.unpriced_tokens, bill.turns
            )
            self._line += parent._line
            parent._children[session_id], self._daily_caps = self, parent._daily_caps.copy()
        if self.caps.daily is not None:
            self._daily_caps[agent] = min(self.caps.daily, self._daily_caps.get(agent, self.caps.daily))
        self._calendar = calendar if self._daily_caps else None

    def close_child(self, session_id: str) -> None:
        """Once its report is in the ledger."""
        if child := self._children.pop(session_id, None):
            child.release()

    def release(self) -> None:
        """The last reservation is settled in the ledger, or was not used."""
        if self._held is not _NOTHING:
            self._held, root = _NOTHING, self._line[-1]
            if root._children:
                root._settled.set()
                root._settled = asyncio.Event()

    async def refresh(self) -> None:
        self.release()
        if self._calendar:
            uses = [(await self._calendar.daily_use(agent), cap) for agent, cap in self._daily_caps.items()]
            self._daily_rooms = [Room(cap - use.used, "max_daily_usd", cap) for use, cap in uses]
            self._is_day_settling = any(use.is_settling for use, _ in uses)

    def quote(self, want: Want) -> ModelRequested | None:
        """What fits at this moment. Nothing is held."""
        if want.is_turn and self._spent_turns(in_flight=True) is not None:
            return None
        left = min(rooms).left if (rooms := self._rooms(priced=want.price is not None)) else None
        return self.ledger.reserve(left, want.price, want.prompt_bound, want.most, want.least, hold_back=want.hold_back)

    @property
    def may_gain_room(self) -> bool:
        """Calls in flight mostly cost far less than they hold."""
        return self._is_day_settling or self._line[-1]._holds_any()

    async def reserve(self, want: Want) -> ModelRequested | None:
        """Hold the call until `release`. It is made smaller or refused only when there is nothing left to wait for."""
        pause = _FIRST_PAUSE
        while True:
            await self.refresh()
            reserved = self.quote(want)
            if (reserved and reserved.max_tokens == want.most) or not self.may_gain_room:
                if reserved is None or await self._hold(reserved, want):
                    return reserved
            elif self._is_day_settling:
                await asyncio.sleep(pause * random.uniform(0.5, 1))
                pause = min(2 * pause, _LONGEST_PAUSE)
            else:
                await self._line[-1]._settled.wait()

    async def _hold(self, reserved: ModelRequested, want: Want) -> bool:
        money = to_pico(reserved.reserved_usd or 0)
        self._held = _Load(money, 0 if want.price else reserved.prompt_bound + reserved.max_tokens, want.is_turn)
        return not self._calendar or await self._calendar.hold(money, self._daily_caps)

    def _holds_any(self) -> bool:
        return self._held is not _NOTHING or any(child._holds_any() for child in self._children.values())

    def _beyond_ledger(self, *, in_flight: bool = True) -> _Load:
        """What it holds, and what its running children have used but not reported."""
        held = self._held if in_flight else _NOTHING
        if not self._children:
            return held
        money, tokens, turns = held._replace(money=held.money + self.kept)
        for child in self._children.values():
            spend, more = child.ledger.session, child._beyond_ledger(in_flight=in_flight)
            # A child that has just been resumed may not yet have counted what its parent already has.
            money += more.money + max(0, spend.confirmed + spend.unconfirmed - child._reported.money)
            tokens += more.tokens + max(0, spend.unpriced_tokens - child._reported.tokens)
            turns += more.turns + max(0, spend.turns - child._reported.turns)
        return _Load(money, tokens, turns)

    def _rooms(self, *, priced: bool) -> list[Room]:
        if len(self._line) == 1 and not self._children and not self._calendar:
            return self.ledger.rooms(self.caps, priced=priced)
        return list(self._shared_rooms(priced))

    def _shared_rooms(self, priced: bool) -> Iterator[Room]:
        for account in self._line:
            load = account._beyond_ledger()
            for room in account.ledger.rooms(account.caps, priced=priced):
                yield room._replace(left=room.left - (load.money if priced else load.tokens))
        kept = sum(account.kept for account in self._line[1:])
        yield from (room._replace(left=room.left - kept) for room in self._daily_rooms if priced)

    def _spent_turns(self, *, in_flight: bool) -> int | None:
        """How far up the line a limit on turns has been reached, if one has."""
        for above, account in enumerate(self._line):
            most = account.max_turns
            if (
                most is not None
                and account.ledger.prompt.turns + account._beyond_ledger(in_flight=in_flight).turns >= most
            ):
                return above
        return None

    def out_of_turns(self) -> RunEnded | None:
        if (above := self._spent_turns(in_flight=False)) is None:
            return None
        error = f"The prompt has used all of max_turns={self._line[above].max_turns}. Raise it and resume to go on."
        return RunEnded("error_max_turns", errors=(error,), limit_above=above)

    def stop(self, *, priced: bool) -> RunEnded:
        """After a reservation was refused."""
        return self.out_of_turns() or RunEnded(
            "error_max_budget_usd", errors=(self.explain_stop(priced=priced),), limit_above=self._tightest(priced)
        )

    def _tightest(self, priced: bool) -> int:
        """How far up the line the limit with the least room is set. Of two equal ones, the higher has less left."""
        _, name, cap = min(self._rooms(priced=priced))
        for above, account in reversed(list(enumerate(self._line))):
            limits = {room.name: room.cap for room in account.ledger.rooms(account.caps, priced=priced)}
            if (limits | {"max_daily_usd": account.caps.daily}).get(name) == cap:
                return above
        return 0

    def explain_stop(self, *, priced: bool) -> str:
        left, name, cap = min(self._rooms(priced=priced))
        if not priced:
            return (
                f"This model has no known price, so a prompt is limited to {cap:,} tokens. "
                "Give its price with prices= and resume."
            )
        later = " Or resume after midnight UTC." * (name == "max_daily_usd")
        return (
            f"The worst case of another call does not fit in the {format_dollars(to_dollars(max(left, 0)))} left of "
            f"{name}={to_dollars(cap):f}. Raise it and resume to go on.{later}"
        )
