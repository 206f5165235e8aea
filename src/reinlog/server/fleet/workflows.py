"""All that Temporal records. Histories outlive a release, so a change here needs `workflow.patched`."""

from datetime import timedelta

from temporalio import workflow
from temporalio.common import Priority, RetryPolicy
from temporalio.exceptions import ActivityError, CancelledError

RUNS, CHORES = "reinlog-runs", "reinlog-chores"  # task queues: a tick must not wait behind runs
SILENCE = timedelta(seconds=5)  # after which a worker counts as gone


@workflow.defn(name="reinlog-session")
class SessionWorkflow:
    def __init__(self) -> None:
        self._has_work = True

    @workflow.signal
    def wake(self) -> None:
        self._has_work = True

    @workflow.run
    async def run(self, session_id: str) -> None:
        while self._has_work:
            if workflow.info().is_continue_as_new_suggested():
                workflow.continue_as_new(session_id)
            self._has_work = False
            try:
                has_more = await _advance(session_id, is_retry=False)
            except ActivityError as error:
                if isinstance(error.cause, CancelledError):
                    raise
                has_more = await _advance(session_id, is_retry=True)
            self._has_work |= has_more


async def _advance(session_id: str, *, is_retry: bool) -> bool:
    """A retry is an activity of its own, so that it can go ahead of the runs that have not begun."""
    backoff = RetryPolicy(backoff_coefficient=1.3, maximum_interval=timedelta(seconds=60))
    has_more: bool = await workflow.execute_activity(
        "advance",
        args=[session_id, is_retry],
        task_queue=RUNS,
        priority=Priority(priority_key=1 if is_retry else None),
        start_to_close_timeout=timedelta(days=365),
        heartbeat_timeout=SILENCE,
        retry_policy=backoff if is_retry else RetryPolicy(maximum_attempts=1),
        cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
    )
    return has_more


@workflow.defn(name="reinlog-chore")
class ChoreWorkflow:
    @workflow.run
    async def run(self, name: str) -> None:
        await workflow.execute_activity(
            "chore",
            name,
            start_to_close_timeout=timedelta(hours=1),
            heartbeat_timeout=SILENCE,
            retry_policy=RetryPolicy(maximum_attempts=1),  # its schedule comes round again
        )
