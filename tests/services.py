"""Real Postgres, Redis and Temporal servers on free loopback ports. Their programs are in SERVICES_BIN or on PATH."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from itertools import count
from pathlib import Path

import psycopg
import pytest
import redis
from helpers import free_port, program

PASSWORD = "the-stores-password"


def find(name):
    return program(name, *filter(None, [os.environ.get("SERVICES_BIN")]), *Path("/usr/lib/postgresql").glob("*/bin"))


class Service:
    stop_signal = signal.SIGINT

    def __init__(self):
        self.port, self.account = free_port(), {}

    def __enter__(self):
        self.folder, self.process = tempfile.mkdtemp(), None
        try:
            self.prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *failure):
        self.stop()
        shutil.rmtree(self.folder)
        self.log.unlink(missing_ok=True)

    def prepare(self):
        pass

    def certify(self):
        """A certificate for 127.0.0.1 that signs itself, in server.crt and server.key."""
        files = ["-out", "server.crt", "-keyout", "server.key", "-newkey", "rsa:2048", "-nodes"]
        names = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
        command = [find("openssl"), "req", "-x509", *files, *names]
        subprocess.run(command, check=True, capture_output=True, cwd=self.folder, **self.account)
        return Path(self.folder, "server.crt")

    @property
    def log(self):
        return Path(f"{self.folder}.log")

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self.command(), cwd=self.folder, env={"HOME": self.folder}, stdout=log, stderr=log, **self.account
            )
        while True:
            assert self.process.poll() is None, f"{self.command()[0]} did not start"
            try:
                return self.ping()
            except (psycopg.OperationalError, redis.RedisError, subprocess.CalledProcessError):
                time.sleep(0.05)

    def stop(self, how=None):
        if self.process:
            self.process.send_signal(how or self.stop_signal)
            self.process.wait()

    def crash(self):
        self.stop(signal.SIGKILL)


class Postgres(Service):
    def __init__(self, *options, needs_vectors=False):
        super().__init__()
        self._options = options
        self._needs_vectors, self._numbers = needs_vectors, count()
        self.account = {"user": "nobody"} if os.geteuid() == 0 else {}  # Postgres refuses to run as root

    def prepare(self):
        if self.account:
            shutil.chown(self.folder, **self.account)
        command = [find("initdb"), "-D", ".", "-U", "boss", "-A", "trust", "-E", "UTF8", "--no-sync"]
        subprocess.run(command, check=True, capture_output=True, cwd=self.folder, **self.account)

    def command(self):
        where = ["-D", ".", "-p", str(self.port), "-h", "127.0.0.1", "-k", ""]
        return [find("postgres"), *where, "-N", "200", *self._options]

    def ping(self):
        if not self.run("SELECT 1 FROM pg_available_extensions WHERE name = 'vector'") and self._needs_vectors:
            (pytest.fail if os.environ.get("CI") else pytest.skip)("pgvector is not installed")

    def run(self, statement, url=None):
        with psycopg.connect(url or self.url("postgres"), autocommit=True) as db:
            return cursor.fetchall() if (cursor := db.execute(statement)).description else None

    def url(self, database):
        return f"postgresql://boss:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_store(self):
        self.run(f"CREATE DATABASE {(name := f'store{next(self._numbers)}')}")
        return self.url(name)

    def crash(self):
        self.stop(signal.SIGQUIT)  # its children end too, and the next start recovers from the log


class Redis(Service):
    def __init__(self, *options):
        super().__init__()
        self._options, self._numbers = options, count()

    def command(self):
        where = ["--port", str(self.port), "--bind", "127.0.0.1", "--requirepass", PASSWORD, "--databases", "4096"]
        return [find("redis-server"), *where, "--appendonly", "yes", "--rename-command", "KEYS", "", *self._options]

    def ping(self):
        with redis.Redis.from_url(self.url(0)) as client:
            client.ping()

    def url(self, database):
        return f"redis://:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_store(self):
        return self.url(next(self._numbers))


class Temporal(Service):
    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    def command(self):
        where = ["--ip", "127.0.0.1", "--port", str(self.port), "--db-filename", "temporal.db"]
        return [find("temporal"), "server", "start-dev", "--headless", *where, "--sqlite-pragma", "journal_mode=WAL"]

    def ping(self):
        command = [find("temporal"), "workflow", "count", "--address", self.address]
        subprocess.run(command, check=True, capture_output=True, env={"HOME": self.folder})
