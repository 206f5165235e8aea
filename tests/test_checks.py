from pathlib import Path

import pytest
from double import use
from helpers import difference, last_message, lookup, of_type, texts_in
from pydantic import BaseModel
from team import Team, plan, step, verdict

from reinlog import Verdict, load_agent


def is_four(attempt):
    return attempt.answer == "4" or f"{attempt.answer} is not the sum."


async def test_a_failed_check_gets_a_retry_that_carries_its_lesson(make_agent, provider, model):
    agent = make_agent("5", "4", model=model, check=is_four)
    result = await agent.run("2 + 2?", session_id="s")
    assert (result.subtype, result.result, result.num_turns) == ("success", "4", 2)
    assert "5 is not the sum." in last_message(provider)
    assert await difference(agent) == ""
    assert "the check passes" in await difference(agent, check=lambda attempt: True)


async def test_three_failed_attempts_end_the_run_with_the_last_answer(make_agent):
    result = await make_agent("5", "6", "7", "4", check=is_four).run("2 + 2?")
    assert (result.subtype, result.result) == ("error_during_execution", "7")
    assert result.errors == ["The answer failed its check 3 times. 7 is not the sum."]


async def test_what_a_check_is_given(make_agent):
    class Sum(BaseModel):
        total: int

    seen = []

    async def check(attempt):
        seen.append(attempt)
        assert attempt.structured_output.total == 4, "Count again."
        return Verdict(True)

    agent = make_agent(use("lookup", key="k"), '{"total": 5}', '{"total": 4}', tools=[lookup], output=Sum, check=check)
    assert (await agent.run("2 + 2?", deps="db", session_id="s")).structured_output.total == 4
    assert [(one.task, one.number, one.deps, one.step, len(one.tool_calls)) for one in seen] == [
        ("2 + 2?", n, "db", None, 1) for n in (1, 2)
    ]
    assert of_type(await agent.history("s"), "checked")[0].reason.startswith("Count again.")


@pytest.mark.parametrize("broken", [lambda attempt: None, lambda attempt: "", lambda attempt: 1 / 0])
async def test_a_broken_check_passes_nothing_and_a_resume_asks_it_again_at_no_cost(broken, make_agent, provider):
    assert (await make_agent("4", check=broken).run("2 + 2?", session_id="s")).subtype == "error_during_execution"
    assert (await make_agent(check=is_four).run(session_id="s")).subtype == "success"
    assert len(provider.requests) == 1


async def test_a_retry_that_repeats_an_effect_gets_the_recorded_result(make_agent, provider):
    sent = []

    def send(to: str) -> str:
        sent.append(to)
        return f"message {len(sent)}"

    script = [use("send", to="an"), "5", [use("send", to="an"), use("send", to="bình")], "4", use("send", to="an"), "4"]
    agent = make_agent(*script, tools=[send], check=is_four)
    result = await agent.run("go", session_id="s")
    assert (sent, result.tool_calls[1].output.endswith("\nmessage 1")) == (["an", "bình"], True)
    assert "have taken effect" in last_message(provider, 2)
    await agent.run("A new prompt may ask for it again.", session_id="s")
    assert sent == ["an", "bình", "an"]
    assert await difference(agent) == ""


async def test_a_file_can_be_written_back_once_the_retry_has_changed_it(make_agent):
    first, second = (use("Write", file_path="f", content=text) for text in ("first", "second"))
    result = await make_agent(first, "5", first, second, first, "4", tools=["Write"], check=is_four).run("go")
    assert ["Not run again" in call.output for call in result.tool_calls] == [False, True, False, False]
    assert Path("f").read_text() == "first"


async def test_a_retry_runs_a_command_again_after_an_edit_but_not_after_a_look(make_agent):
    append, test, look, edit = (
        use("Bash", command=command) for command in ("echo row >> ledger", "cat code", "ls", "sed -i s/bad/fix/ code")
    )
    Path("code").write_text("bad")
    script = [append, test, "5", look, append, edit, test, "4"]
    agent = make_agent(*script, tools=["Bash"], sandbox={"write_workspace": True}, check=is_four)
    result = await agent.run("go", session_id="s")
    assert (Path("ledger").read_text(), result.tool_calls[-1].output) == ("row\n", "fix")
    assert await difference(agent) == ""


async def test_a_critic_judges_by_the_evidence_and_is_paid_from_the_same_cap(make_agent, provider):
    verdicts = iter(["I am not sure.", verdict(False, "No source.", "Cite the lookup."), verdict(True)])
    team = Team([use("lookup", key="k"), "first", "second"], lambda body: next(verdicts))
    agent = make_agent(team, tools=[lookup], check="openai:claude-sonnet-5-6")
    result = await agent.run("go", session_id="s")
    assert (result.result, result.num_turns, result.total_cost_usd) == ("second", 6, float(provider.meter.bill))
    assert "value of k" in team.told("critic") and "tools" not in team.seen["critic"][0]
    assert "Cite the lookup." in team.told("root") and provider.paths.count("/v1/chat/completions") == 3
    assert await difference(agent) == ""


async def test_a_critic_without_a_verdict_passes_nothing(make_agent):
    result = await make_agent(Team(["answer"], ["Looks fine!"]), check=True).run("go")
    assert (result.is_error, result.result, "no verdict" in result.errors[0]) == (True, "answer", True)


async def test_lessons_that_led_to_success_are_recalled_for_that_user_on_a_similar_goal(make_agent, make_memory):
    def check(attempt):
        return attempt.answer == "right" or Verdict(False, "Wrong.", f"Convert the currency in {attempt.step}.")

    team = Team([plan(step("sum"), step("never")), "Done."], sum=["wrong", "right"])
    memory = make_memory()
    agent = make_agent(team, planning=True, check=check, memory=memory)
    await agent.run("Reconcile the March supplier invoices", user="an", session_id="s")
    (lesson,) = await texts_in(memory.for_user("an"), where={"kind": "lesson"})
    assert lesson.endswith("Lesson: Convert the currency in sum.")
    assert not [text for text in await texts_in(memory.for_user("an"), where={"kind": "turn"}) if "do sum" in text]
    assert await difference(agent) == ""

    for user in ("an", "bình"):
        team.seen.clear()
        await agent.run("Reconcile the April supplier invoices", user=user, session_id=user)
        assert ["Convert the currency" in team.told(name, 0) for name in ("root", "sum")] == [user == "an"] * 2
    await agent.delete("s")
    await agent.delete("an")
    assert await texts_in(memory.for_user("an")) == []


async def test_an_agent_file_names_its_check(provider):
    Path("checks.py").write_text("def check(attempt):\n    return attempt.answer == '4'\n")
    Path("agent.toml").write_text('check = "checks.py:check"\nmax_attempts = 2\n')
    provider.script = ["5", "6"]
    async with load_agent("agent.toml", base_url=provider.url, api_key="dummy") as agent:
        assert (await agent.run("go")).errors == ["The answer failed its check 2 times."]
