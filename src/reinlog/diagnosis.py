"""Trying each thing that an agent depends on, before a run has to find out."""

import os
import shlex
from collections.abc import AsyncIterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, NamedTuple

from reinlog.agent import Agent, new_session_id
from reinlog.budget.money import format_dollars, to_dollars
from reinlog.errors import ReinlogError
from reinlog.journal import open_store
from reinlog.loop.setup import Setup
from reinlog.models.base import Attempt, Model, Reply
from reinlog.models.faults import ModelFault
from reinlog.models.remote import RemoteModel
from reinlog.testing import ScriptedModel, call

# It asks for more than it allows, to see whether the endpoint keeps to the limit.
_PROMPT, _MAX_TOKENS = "Count from 1 to 100.", 16
_IDLE_SECONDS = 30


class Finding(NamedTuple):
    status: Literal["ok", "note", "fail"]
    subject: str
    text: str


async def diagnose(agent: Agent, *, offline: bool) -> AsyncIterator[Finding]:
    setups = list(agent.setup.tree())
    for model in dict.fromkeys(model for setup in setups for model in setup.models.all):
        async for finding in _model(model, agent.setup, offline):
            yield finding
    yield await _store(agent.store)
    yield await _sandbox([setup for setup in setups if "Bash" in setup.toolbox.by_name])
    if not offline:
        async for finding in _tools_and_memory(agent.setup):
            yield finding


async def _model(model: Model, setup: Setup, offline: bool) -> AsyncIterator[Finding]:
    subject = "key" if isinstance(model, RemoteModel) else "model"
    if offline and subject == "model":
        yield Finding("note", subject, f"{model.id} was not loaded.")
        return
    try:
        await model.prepare()
    except ReinlogError as error:
        yield Finding("fail", subject, str(error))
        return
    if not isinstance(model, RemoteModel):
        yield Finding("ok", subject, f"{model.id} loads, and holds {model.tariff.window:,} tokens.")
        return
    yield Finding("ok", subject, f"{model.name} has one from {model.endpoint.key_source}.")
    if price := model.tariff.now():
        rates = [format_dollars(to_dollars(rate * 1_000_000)) for rate in price.tiers[0][:2]]
        yield Finding("ok", "price", f"{rates[0]} in and {rates[1]} out, for a million tokens.")
    else:
        yield Finding("note", "price", "It is not known, so only a limit in tokens holds. Give it with prices.")
    yield await _endpoint(model, setup, offline)


async def _endpoint(model: RemoteModel, setup: Setup, offline: bool) -> Finding:
    url, price, limit = model.endpoint.shown_url, model.tariff.now(), _MAX_TOKENS + model.least_output
    request = model.lone_request("", _PROMPT)
    worst = price.worst_case(request.size.bound, limit) if price else 0
    if offline or any(cap is not None and cap < worst for cap in setup.caps):
        return Finding("note", "endpoint", f"{url} was not called{'' if offline else ': the cap has no room'}.")
    try:
        reply = await _ask(model, Attempt(request, limit, _IDLE_SECONDS, lambda text: None))
    except ModelFault as fault:
        return Finding("fail", "endpoint", fault.message)
    if reply.usage is None:
        return Finding("note", "endpoint", f"{url} answers, but reports no usage. Costs will be estimates.")
    if reply.usage.output > 2 * limit:  # some count an end token or two beyond the limit
        problem = f"wrote {reply.usage.output} tokens where {limit} were allowed. A cap cannot hold on it"
        return Finding("fail", "endpoint", f"{url} {problem}.")
    cost = f" The call cost {format_dollars(to_dollars(price.cost(reply.usage)))}." if price else ""
    return Finding("ok", "endpoint", f"{url} answers, reports usage and keeps to max_tokens.{cost}")


async def _ask(model: Model, attempt: Attempt) -> Reply:
    while True:
        try:
            return await model.complete(attempt)
        except ModelFault as fault:
            if fault.kind != "adapted":
                raise


async def _store(location: str | os.PathLike[str] | None) -> Finding:
    store, session_id = open_store(location), f"doctor-{new_session_id()}"
    try:
        lease = await store.claim(session_id, user=None, agent=None, create=True, wait=0, on_mail=lambda: None)
        await store.release(lease)
        await store.delete(session_id)
    except ReinlogError as error:
        return Finding("fail", "store", str(error))
    finally:
        await store.close()
    return Finding("ok", "store", f"{store.location} can be read and written.")


async def _sandbox(users: list[Setup]) -> Finding:
    """A real command tries to leave it. That it does not work matters only to an agent that has Bash."""
    writes = any((setup.settings.sandbox or {}).get("write_workspace") for setup in users)
    with TemporaryDirectory() as workspace, TemporaryDirectory() as outside:
        (private := Path(outside, "private")).write_text("leaked")
        path = shlex.quote(str(private))
        model = ScriptedModel([call("Bash", command=f"echo started; cat {path}; echo changed > {path}"), "done"])
        try:
            async with Agent(
                model,
                tools=["Bash"],
                sandbox={"write_workspace": writes},
                workspace=workspace,
                store=f"{workspace}/store/",
            ) as agent:
                said = (await agent.run("Try the sandbox.")).tool_calls[0].output
        except ReinlogError as error:
            said = str(error)
        if "leaked" in said or private.read_text() != "leaked":
            return Finding("fail", "sandbox", "A command reached a file outside it. Do not give an agent Bash here.")
    if "started" in said:
        return Finding("ok", "sandbox", "A command ran in it, and could not read or write a file outside.")
    return Finding("fail" if any(not setup.settings.host_commands for setup in users) else "note", "sandbox", said)


async def _tools_and_memory(root: Setup) -> AsyncIterator[Finding]:
    try:
        await root.start_tools()
    except ReinlogError as error:
        yield Finding("fail", "tools", str(error))
    else:
        if count := sum(len(setup.toolbox.by_name) for setup in root.tree()):
            yield Finding("ok", "tools", f"All {count} are ready.")
    for memory in filter(None, (setup.memory for setup in root.tree())):
        try:
            await memory.engine.prepare()
        except ReinlogError as error:
            yield Finding("fail", "memory", str(error))
        else:
            yield Finding("ok", "memory", f"{memory.options.location} is ready.")
