"""Servers and workers in processes of their own, on a real Postgres and Temporal."""

import asyncio
import signal
from contextlib import asynccontextmanager

from served import Server
from services import Postgres, Temporal


class Fleet:
    def __init__(self, provider, postgres, temporal, arguments):
        self._provider, self.postgres, self.temporal, self.members = provider, postgres, temporal, []
        self.store = postgres.new_store()
        self.environment = {}
        self._arguments = ["--store", self.store, "--temporal", temporal.address, *arguments]

    def keep_sessions_in(self, redis):
        self._arguments[:2] = ["--store", redis, "--records", self.store]

    async def add(self, command, *arguments):
        self.members.append(member := Server(self._provider, command))
        member.environment |= self.environment
        return await member.start(*self._arguments, *arguments)

    def epochs(self):
        """Of the sessions whose owner has a connection, as a frozen one does."""
        tokens = "SELECT (classid::bigint << 32 | objid::bigint)::text FROM pg_locks WHERE locktype = 'advisory'"
        return dict(self.postgres.run(f"SELECT id, epoch FROM reinlog.sessions WHERE owner IN ({tokens})", self.store))

    async def until_taken_over(self, epochs):
        """How long that takes depends on the machine's load."""
        async with asyncio.timeout(90):
            while not any(epoch > epochs.get(session, epoch) for session, epoch in self.epochs().items()):
                await asyncio.sleep(0.2)

    async def add_all(self, *commands):
        return await asyncio.gather(*map(self.add, commands))


@asynccontextmanager
async def running_fleet(provider, *arguments):
    with Postgres() as postgres, Temporal() as temporal:
        fleet = Fleet(provider, postgres, temporal, arguments)
        try:
            yield fleet
        finally:
            for member in fleet.members:
                if member.process:
                    member.process.send_signal(signal.SIGKILL)
            for member in fleet.members:
                await member.close()
