import pytest
from double import Say, use
from helpers import last_message, lookup, text_of
from pydantic import BaseModel, Field


class Invoice(BaseModel):
    number: str
    total: int = Field(gt=0)


GOOD = '{"number": "HĐ-7", "total": 120000}'


@pytest.mark.parametrize(
    "answer",
    [GOOD, f"```json\n{GOOD}\n```", f"Here [see 1] it is {{ok}}: {GOOD} [2]", f'Not {{"total": 0}} but {GOOD}.'],
)
async def test_the_answer_is_found_and_typed(answer, make_agent, provider, model):
    agent = make_agent(use("lookup", key="a"), answer, model=model, tools=[lookup], output=Invoice)
    result = await agent.run("go", session_id="s")
    assert result.structured_output == Invoice(number="HĐ-7", total=120000)
    assert (await agent.run(session_id="s")).structured_output == result.structured_output
    assert "exclusiveMinimum" in text_of(provider.requests[0])
    assert "tool_choice" not in provider.requests[0]


async def test_a_wrong_answer_is_sent_back_with_its_problem(make_agent, provider):
    result = await make_agent('{"number": "1", "total": -5}', GOOD, output=Invoice).run("go")
    assert "total: Input should be greater than 0" in last_message(provider)
    assert (result.subtype, result.num_turns) == ("success", 2)


@pytest.mark.parametrize(
    "answer", ["No JSON here", f'{{"draft": {GOOD}, oops', "[" * 5000, '{"number": "1", "total": NaN}']
)
async def test_repairs_are_bounded(answer, make_agent):
    result = await make_agent(lambda body: answer, output=Invoice).run("go")
    assert (result.subtype, result.num_turns) == ("error_max_structured_output_retries", 4)
    assert result.structured_output is None


async def test_a_json_schema_gives_plain_values_also_across_a_cut(make_agent):
    schema = {"type": "array", "items": {"type": "string", "format": "date"}}
    agent = make_agent('["tomorrow"]', Say('["2027-', stop="max_tokens"), '01-03"]', output=schema)
    assert (await agent.run("go")).structured_output == ["2027-01-03"]
