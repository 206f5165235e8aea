import os
import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg
import pytest
from helpers import free_port, use_tool, use_tools
from services import Postgres

from reinlog import Agent, ConfigError
from reinlog.testing import ScriptedModel, call

TABLES = """CREATE TABLE orders (id integer PRIMARY KEY, customer text, placed date, total numeric);
INSERT INTO orders VALUES (1, 'Nguyễn, An', '2027-01-02', 120000.5), (2, NULL, '2026-12-31', 5);"""
ROLES = """CREATE ROLE app LOGIN PASSWORD 'app-pass/word'; CREATE ROLE files LOGIN IN ROLE pg_read_server_files;
CREATE ROLE deputy LOGIN NOINHERIT IN ROLE boss; CREATE SEQUENCE counter; GRANT ALL ON SCHEMA public TO app;
CREATE FUNCTION wipe() RETURNS int LANGUAGE sql SECURITY DEFINER AS 'DELETE FROM orders RETURNING 1';
GRANT ALL ON orders, counter TO app"""


@pytest.fixture(scope="session")
def postgres():
    """A real server, whose role `app` could write if the tool let it."""
    with Postgres() as server:
        server.run(TABLES + ROLES)
        yield lambda role="app:app-pass%2Fword": f"postgresql://{role}@127.0.0.1:{server.port}/postgres"


@pytest.fixture(params=["sqlite", "postgres"])
def url(request):
    if request.param == "postgres":
        return request.getfixturevalue("postgres")()
    with closing(sqlite3.connect("shop #1.db")) as db:
        db.executescript(TABLES)
    return "shop #1.db"


async def ask(url, *queries, **options):
    turn = [call("Sql", **query if isinstance(query, dict) else {"query": query}) for query in queries]
    return (await use_tools([turn], tools=["Sql"], databases={"shop": {"url": url, **options}})).tool_calls


async def test_queries_take_bound_parameters_and_give_a_table(url):
    by_day = {
        "query": "SELECT * FROM orders WHERE placed >= $1 AND total > $2 ORDER BY id",
        "params": ["2026-01-01", 1],
    }
    hostile = {"query": "SELECT id FROM orders WHERE customer = $1", "params": ["' OR ''='"]}
    rows, none, percent, wrong = await ask(
        url, by_day, hostile, "SELECT id FROM orders WHERE customer LIKE 'N%';", "SELECT nope FROM orders"
    )
    assert rows.output == 'id,customer,placed,total\n1,"Nguyễn, An",2027-01-02,120000.5\n2,NULL,2026-12-31,5\n(2 rows)'
    assert (none.output.endswith("(0 rows)"), percent.output) == (True, "id\n1\n(1 row)")
    assert (wrong.status, "nope" in wrong.output) == ("error", True)


async def test_the_schema_can_be_discovered(url):
    everything, none = await ask(url, {}, {"table": "zebra"})
    assert all(words in everything.output for words in ("orders", "placed date", "PRIMARY KEY"))
    assert none.output.endswith("(0 rows)")


async def test_rows_and_time_are_limited(url):
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT {} FROM n"
    many, slow = await ask(url, endless.format("i"), endless.format("count(*)"), max_rows=3, timeout=0.5)
    assert many.output.startswith("i\n1\n2\n3\n(3 rows shown; there are more")
    assert (slow.status, slow.output) == ("error", "The query was stopped after 0.5 seconds.")


WRITES = """DELETE FROM orders
UPDATE orders SET total = 0 RETURNING id
DROP TABLE orders
CREATE TEMP TABLE t AS SELECT 1
WITH gone AS (DELETE FROM orders RETURNING 1) SELECT * FROM gone
WITH one AS (SELECT 1) DELETE FROM orders
SELECT 1; DELETE FROM orders
COMMIT; DELETE FROM orders
SELECT 1; SELECT 2
ATTACH 'other.db' AS other
VACUUM INTO 'copy.db'
PRAGMA query_only = OFF
PRAGMA journal_mode = WAL
SELECT load_extension('x')
SET TRANSACTION READ WRITE
BEGIN READ WRITE
SET default_transaction_read_only = off
SELECT set_config('transaction_read_only', 'off', true), wipe()
SELECT set_config('transaction_read_only', NULL, true), wipe()
DO $$ BEGIN RESET transaction_read_only; DELETE FROM orders; COMMIT; END $$
SELECT wipe()
SELECT nextval('counter')
SELECT * INTO copied FROM orders
EXPLAIN ANALYZE DELETE FROM orders
COPY orders TO PROGRAM 'true'
COPY orders TO STDOUT
SELECT pg_read_file('postgresql.conf')""".splitlines()


async def test_every_write_fails_and_nothing_changes(url):
    made = await ask(url, *WRITES)
    assert [one.input for one in made if one.status != "error"] == []
    assert (await ask(url, "SELECT count(*), sum(total) > 0 FROM orders"))[0].output.splitlines()[1][:2] == "2,"
    assert not {"other.db", "copy.db"} & set(os.listdir())


async def test_sqlites_own_ways_of_reading_work():
    sqlite3.connect("a.db").executescript(TABLES).connection.close()
    made = await ask(
        "sqlite:///a.db",
        "PRAGMA table_info(orders)",
        "SELECT value FROM json_each('[7]')",
        {"query": "SELECT ?, x'00ff'", "params": [1]},
    )
    assert ([one.status for one in made], "1,\\x00ff" in made[2].output) == (["ok"] * 3, True)


@pytest.mark.parametrize("role", ["boss", "files", "deputy"])
async def test_a_role_with_power_over_the_server_is_refused(role, postgres):
    with pytest.raises(ConfigError, match="superuser or has powers"):
        await ask(postgres(role), "SELECT 1")


async def test_connections_are_pooled_clean_and_replaced_when_they_die(postgres):
    def restart() -> None:
        with psycopg.connect(postgres("boss")) as db:
            db.execute("SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE usename = 'app'")

    dirty = "SELECT pg_backend_pid(), {}, pg_advisory_lock(1), set_config('search_path', '', false)"
    clean = "SELECT (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'), count(*), 'infinity'::date FROM orders"
    turns = [
        *(call("Sql", query=dirty.format(n)) for n in range(6)),
        call("Sql", query=clean),
        call("restart"),
        call("Sql", query=clean),
    ]
    made = (await use_tools(turns, tools=["Sql", restart], databases={"shop": postgres()})).tool_calls
    assert len({one.output.splitlines()[1].split(",")[0] for one in made[:6]}) <= 2
    assert made[6].output.splitlines()[1] == made[8].output.splitlines()[1] == "0,2,infinity"


async def test_a_database_that_is_down_is_an_error_for_the_model_without_the_password():
    made = await use_tool(
        "Sql", {"databases": {"shop": f"postgresql://app:pass-word@127.0.0.1:{free_port()}/x"}}, query="SELECT 1"
    )
    assert (made.status, "refused" in made.output, "pass-word" in made.output) == ("error", True, False)


@pytest.mark.parametrize(
    ("databases", "words"),
    [
        ({}, "needs databases"),
        ({"a": "none.db"}, "no file"),
        ({"a": "mysql://u:p@h/d"}, "not mysql://.$"),
        ({"a": "runs.db"}, "session store"),
    ],
)
async def test_wrong_databases_are_refused(databases, words):
    Path("runs.db").touch()
    with pytest.raises(ConfigError, match=words):
        await Agent(ScriptedModel([]), tools=["Sql"], databases=databases, store="runs.db").run("go")
