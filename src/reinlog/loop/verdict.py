"""What follows a reply that called no tools."""

from reinlog.events import ModelReplied, Notice, RunEnded
from reinlog.loop import notices, replies
from reinlog.loop.output import Output
from reinlog.loop.prompt import Prompt
from reinlog.tools.schemas import Invalid

# Each of these is a paid call, so like a loop they end by the fourth.
MOST_RETRIES = 3


def failure(message: str, *, final: bool = False) -> RunEnded:
    return RunEnded("error_during_execution", errors=(message,), final=final)


def judge(reply: ModelReplied, prompt: Prompt, output: Output | None) -> RunEnded | Notice | None:
    """End the run, tell the model something, or with None simply ask it again."""
    reason = reply.stop_reason
    if reason in replies.FINISHED:
        return _judge_answer(prompt, output)
    if reason in replies.PAUSED:
        return None
    if reason in replies.CUT_OFF:
        if prompt.notices["cut_off"] >= MOST_RETRIES:
            return failure(f"The reply was cut off ({reason}) {MOST_RETRIES + 1} times in a row. Raise max_tokens.")
        return notices.notice("cut_off", notices.CUT_OFF_CALL if replies.has_tool_use(reply) else notices.CUT_OFF_TEXT)
    if reason == "schema_enforcement_failed":
        return after_misfire(prompt, "It did not match its schema.")
    if reason == "refusal":
        explanation = (reply.extra.get("stop_details") or {}).get("explanation") or ""
        return failure(f"The model refused to go on. {explanation}".strip(), final=True)
    return failure(f"The reply stopped for a reason that reinlog does not know: {reason!r}.", final=True)


def after_misfire(prompt: Prompt, problem: str) -> RunEnded | Notice:
    if prompt.notices["misfire"] >= MOST_RETRIES:
        return failure(f"The provider dropped the model's reply {MOST_RETRIES + 1} times in a row: {problem}")
    return notices.notice("misfire", problem)


def _judge_answer(prompt: Prompt, output: Output | None) -> RunEnded | Notice:
    if output:
        try:
            output.parse(prompt.answer)
        except Invalid as problem:
            if prompt.repairs < MOST_RETRIES:
                return notices.notice("repair", str(problem))
            error = f"The answer still did not fit the output schema after {MOST_RETRIES} repairs: {problem}."
            return RunEnded("error_max_structured_output_retries", errors=(error,), final=True)
    elif not prompt.answer.strip():
        if not prompt.notices["empty"]:
            return notices.notice("empty")
        if not prompt.results:  # after tool calls, saying nothing is a way of being done
            return failure("The model gave an empty reply twice.")
    return RunEnded("success", prompt.answer if prompt.answer.strip() else "", final=True)
