"""How much of a reply counts, by the way it stopped."""

from reinlog.events import Json, ModelReplied

FINISHED = ("end_turn", "stop_sequence")
PAUSED = ("pause_turn", "compaction")
CUT_OFF = ("max_tokens", "server_timeout")
DROPPED = ("refusal", "schema_enforcement_failed", "model_context_window_exceeded")


def is_whole(reply: ModelReplied) -> bool:
    if reply.stop_reason == "tool_use":
        return reply.purpose == "turn"
    return reply.stop_reason in FINISHED or reply.stop_reason in PAUSED


def has_tool_use(reply: ModelReplied) -> bool:
    return any(block.get("type") == "tool_use" for block in reply.content)


def sendable_content(reply: ModelReplied) -> list[Json]:
    """What goes back to the model. Of a partial reply that is only the text: its last block may be half a call."""
    if reply.stop_reason in DROPPED:
        return []
    whole = is_whole(reply)
    # Providers refuse blank text, and a message that is nothing but thinking.
    content = [b for b in reply.content if ((b.get("text") or "").strip() if b.get("type") == "text" else whole)]
    return content if any(block.get("type") not in ("thinking", "redacted_thinking") for block in content) else []
