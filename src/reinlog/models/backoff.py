"""How long to wait for a provider, and when to give up."""

import random
import time

from reinlog.models.faults import ModelFault

_FIRST_WAIT, _LONGEST_WAIT = 0.5, 15.0
_LONGEST_RETRY_AFTER = 900.0
_FEWEST_RETRIES = 2  # however long each attempt took


class Backoff:
    def __init__(self, retry_timeout: float, idle_timeout: float) -> None:
        self._retry_timeout = retry_timeout
        self.idle_seconds = idle_timeout
        self.reset()

    def reset(self) -> None:
        self._failures = 0
        self._since = 0.0

    def wait_after(self, fault: ModelFault, *, has_fallback: bool = False) -> float | None:
        """Seconds until the next attempt, or None if there is none."""
        if fault.kind == "adapted":
            return 0.0
        if fault.kind not in ("transient", "stalled") or not self._retry_timeout:
            return None
        self._since = self._since or time.monotonic()
        self._failures += 1
        is_slow = fault.kind == "stalled" or (fault.retry_after or 0) > _LONGEST_WAIT
        if has_fallback and (is_slow or self._failures > _FEWEST_RETRIES):
            return None
        if fault.kind == "stalled":
            self.idle_seconds *= 2  # the model may be slow rather than gone
        if self._failures > _FEWEST_RETRIES and time.monotonic() - self._since >= self._retry_timeout:
            fault.message += f" Gave up after {self._failures} attempts; resume to try again."
            return None
        if fault.retry_after and fault.retry_after > max(_LONGEST_RETRY_AFTER, self._retry_timeout):
            fault.message += f" The provider asks for a wait of {fault.retry_after:.0f} seconds; resume then."
            return None
        wait = min(_LONGEST_WAIT, _FIRST_WAIT * 2 ** min(self._failures - 1, 10)) * random.uniform(0.75, 1)
        # A provider that keeps asking for no wait at all is not hammered.
        if fault.retry_after is not None:
            wait = fault.retry_after if self._failures <= 10 else max(wait, fault.retry_after)
        return round(wait, 3)
