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
