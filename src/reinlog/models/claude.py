"""Settings that Claude models refuse, caught before anything is sent."""

import re

from reinlog.errors import ConfigError
from reinlog.models.base import Sampling

_NAME = re.compile(r"claude-(opus|sonnet|haiku|fable|mythos)-(\d+)(?:[-.](\d)(?!\d))?")


def check_sampling(model: str, sampling: Sampling, *, own_host: bool) -> None:
    if not (match := _NAME.search(model)):
        return
    family, version = match[1], (int(match[2]), int(match[3] or 0))
    always_thinks = family in ("fable", "mythos") or (family != "haiku" and version >= (5, 5))
    if sampling.temperature is not None and (own_host or version >= (4, 7)):
        refuser = "Anthropic's current API" if own_host else model
        raise ConfigError(f"temperature: {refuser} does not accept it. Remove it, or set effort instead.")
    if isinstance(sampling.thinking, int) and version >= (4, 7):
        raise ConfigError(f"thinking: {model} takes no token budget. Use 'adaptive', and set effort.")
    if sampling.thinking == "disabled" and always_thinks:
        instead = "thinking='between_tools'" if (family, version) == ("sonnet", (5, 5)) else "effort='low'"
        raise ConfigError(f"thinking: {model} cannot stop thinking. Use {instead}.")
    if (sampling.effort and (family, version) == ("haiku", (4, 5))) or (sampling.effort, version) == ("xhigh", (4, 6)):
        raise ConfigError(f"effort: {model} does not accept {sampling.effort!r}.")
