"""Each contender as its own docs would have it, streaming.

A driver sets up, yields `run(prompt, session_id)`, which returns the final text, and cleans up. It imports its own
framework, since each runs in a different environment, and stores nothing outside `folder`.
"""

import contextlib
import os

from workload import KEY, MAX_TURNS, MODEL, SCHEMA, lookup


async def reinlog(url, folder, variant):
    """With its defaults on: journal, budget, validation and loop guard."""
    from reinlog import Agent, tool

    async def run(prompt, session_id):
        async for event in agent.stream(prompt, session_id=session_id):
            last = event
        assert last.subtype == "success", last.errors
        return last.result

    model, tools = f"openai:{MODEL}" if variant == "openai" else MODEL, [tool(lookup, read_only=variant != "effects")]
    limits = {"max_turns": MAX_TURNS, "max_budget_usd": 1000}
    store = folder if "://" in folder else f"{folder}/journal.db"
    async with Agent(model, base_url=url, api_key=KEY, tools=tools, store=store, **limits) as agent:
        yield run


async def sdk_loop(url, folder, variant):
    from anthropic import AsyncAnthropic

    async def run(prompt, session_id):
        messages = [{"role": "user", "content": prompt}]
        tools = [{"name": "lookup", "description": "Look up a key.", "input_schema": SCHEMA}]
        while True:
            async with client.messages.stream(model=MODEL, max_tokens=1024, tools=tools, messages=messages) as stream:
                reply = await stream.get_final_message()
            if reply.stop_reason != "tool_use":
                return reply.content[0].text
            calls = [block for block in reply.content if block.type == "tool_use"]
            results = [{"type": "tool_result", "tool_use_id": c.id, "content": await lookup(**c.input)} for c in calls]
            content = [b.to_dict(exclude_none=True) for b in reply.content] if variant == "dicts" else reply.content
            messages += [{"role": "assistant", "content": content}, {"role": "user", "content": results}]

    async with AsyncAnthropic(base_url=url, api_key=KEY) as client:
        yield run


async def sdk_runner(url, folder, variant):
    from anthropic import AsyncAnthropic, beta_async_tool

    async def run(prompt, session_id):
        messages = [{"role": "user", "content": prompt}]
        runner = client.beta.messages.tool_runner(
            model=MODEL, max_tokens=1024, tools=tools, stream=True, messages=messages
        )
        return (await runner.until_done()).content[0].text

    tools = [beta_async_tool(lookup)]
    async with AsyncAnthropic(base_url=url, api_key=KEY) as client:
        yield run


async def pydantic_ai(url, folder, variant):
    from pydantic_ai import Agent, UsageLimits
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    async def drain(context, events):
        async for _ in events:
            pass

    async def run(prompt, session_id):
        limits = UsageLimits(request_limit=MAX_TURNS)
        return (await agent.run(prompt, usage_limits=limits, event_stream_handler=drain)).output

    model = AnthropicModel(MODEL, provider=AnthropicProvider(base_url=url, api_key=KEY))
    agent = Agent(model, tools=[lookup], model_settings={"max_tokens": 1024})
    yield run


async def openai_agents(url, folder, variant):
    from agents import Agent, OpenAIChatCompletionsModel, Runner, SQLiteSession, function_tool, set_tracing_disabled
    from openai import AsyncOpenAI

    async def run(prompt, session_id):
        with (
            contextlib.closing(SQLiteSession(session_id, f"{folder}/db"))
            if variant
            else contextlib.nullcontext() as saved
        ):
            result = Runner.run_streamed(agent, prompt, max_turns=MAX_TURNS, session=saved)
            async for _ in result.stream_events():
                pass
        return result.final_output

    set_tracing_disabled(True)
    async with AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY) as client:
        agent = Agent(name="bench", model=OpenAIChatCompletionsModel(MODEL, client), tools=[function_tool(lookup)])
        yield run


async def langgraph(url, folder, variant):
    from langchain.agents import create_agent
    from langchain_anthropic import ChatAnthropic

    async def run(prompt, session_id):
        config = {"recursion_limit": MAX_TURNS, "configurable": {"thread_id": session_id}}
        chunks = agent.astream({"messages": [{"role": "user", "content": prompt}]}, config, stream_mode="messages")
        return "".join([chunk.text async for chunk, _ in chunks if chunk.type != "tool"])

    saver = contextlib.nullcontext()
    if variant == "postgres":
        from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver

        saver = AsyncPostgresSaver.from_conn_string(folder)
    elif variant:
        from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

        saver = AsyncSqliteSaver.from_conn_string(f"{folder}/db")
    async with saver as checkpointer:
        if variant == "postgres":
            await checkpointer.setup()
        model = ChatAnthropic(model=MODEL, base_url=url, api_key=KEY, max_tokens=1024)
        agent = create_agent(model, [lookup], checkpointer=checkpointer)
        yield run


async def agno(url, folder, variant):
    from agno.agent import Agent
    from agno.models.anthropic import Claude

    async def run(prompt, session_id):
        return "".join([event.content or "" async for event in agent.arun(prompt, session_id=session_id, stream=True)])

    storage = {}
    if variant:
        from agno.db.sqlite import SqliteDb

        storage = {"db": SqliteDb(db_file=f"{folder}/db"), "checkpoint": "tool-batch" if variant == "step" else None}
    model = Claude(id=MODEL, api_key=KEY, max_tokens=1024, client_params={"base_url": url})
    agent = Agent(model=model, tools=[lookup], telemetry=False, **storage)
    yield run


async def strands(url, folder, variant):
    from strands import Agent, tool
    from strands.agent.conversation_manager import NullConversationManager
    from strands.models.anthropic import AnthropicModel
    from strands.session import FileSessionManager

    async def run(prompt, session_id):
        saved, whole = FileSessionManager(session_id, folder) if variant else None, NullConversationManager()
        agent = Agent(
            model=model, tools=tools, callback_handler=None, conversation_manager=whole, session_manager=saved
        )
        return str(await agent.invoke_async(prompt)).strip()

    model = AnthropicModel(client_args={"base_url": url, "api_key": KEY}, model_id=MODEL, max_tokens=1024)
    tools = [tool(lookup)]
    yield run


async def claude_agent_sdk(url, folder, variant):
    from claude_agent_sdk import ClaudeAgentOptions, ClaudeSDKClient, create_sdk_mcp_server, tool

    @tool("lookup", "Look up a key.", SCHEMA)
    async def served_lookup(arguments):
        return {"content": [{"type": "text", "text": await lookup(**arguments)}]}

    async def run(prompt, session_id):
        options = ClaudeAgentOptions(
            model=MODEL,
            system_prompt="",
            tools=[],
            setting_sources=[],
            strict_mcp_config=True,
            env=environment,
            mcp_servers={"bench": create_sdk_mcp_server("bench", tools=[served_lookup])},
            allowed_tools=["mcp__bench__lookup"],
            include_partial_messages=True,
        )
        async with ClaudeSDKClient(options) as client:
            await client.query(prompt)
            return [message async for message in client.receive_response()][-1].result

    off = [
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
        "DISABLE_TELEMETRY",
        "DISABLE_AUTOUPDATER",
        "DISABLE_AUTO_COMPACT",
    ]
    environment = dict.fromkeys(off, "1") | {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": KEY}
    environment |= {"CLAUDE_CONFIG_DIR": folder, "CLAUDE_CODE_TMPDIR": os.environ["TMPDIR"]}
    yield run
