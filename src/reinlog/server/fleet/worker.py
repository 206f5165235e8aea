"""A worker: each run is one activity, which goes on from the journal wherever Temporal sends it."""

import asyncio
import logging
import warnings
from contextlib import suppress
from datetime import timedelta
from typing import Any

from temporalio import activity, client
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError
from temporalio.worker import PollerBehaviorSimpleMaximum, UnsandboxedWorkflowRunner, Worker

from reinlog.errors import ConfigError, ReinlogError, SessionError
from reinlog.loop.inbox import cancel
from reinlog.server.conductor import advance
from reinlog.server.fleet.member import Member
from reinlog.server.fleet.workflows import CHORES, RUNS, SILENCE, ChoreWorkflow, SessionWorkflow
from reinlog.server.options import Options
from reinlog.server.queue import wind_down
from reinlog.server.services import attempt
from reinlog.text import one_line

log = logging.getLogger("reinlog.server")
_BEAT = timedelta(seconds=1.5)


async def _beating(task: asyncio.Task[Any]) -> None:
    """Until the task ends. A cancel of the activity leaves it running."""
    while not (await asyncio.wait([task], timeout=_BEAT.total_seconds() / 2))[0]:
        activity.heartbeat()


class Runner(Member):
    serves_clients = False

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._running: dict[str, asyncio.Task[bool | None]] = {}
        self._workers: dict[Worker, asyncio.Task[None]] = {}
        self.metrics.gauge("runs_active", "Runs under way.", lambda: len(self._running))
        self._timetable = {
            "ticks": (2, [self.schedules.fire_due, self.notice_mail, self.work.reclaim]),
            "sweep": (3600, [self.sessions.sweep]),
        } | ({"webhooks": (2, [self.webhooks.send_due])} if options.webhook_url else {})

    async def start(self) -> None:
        logging.getLogger("temporalio.activity").setLevel(logging.ERROR)  # a traceback for each take-over otherwise
        warnings.filterwarnings("ignore", "Cannot find activity to cancel")  # it had just ended
        for name, (seconds, _) in self._timetable.items():
            action = client.ScheduleActionStartWorkflow(
                ChoreWorkflow.run, name, id=f"reinlog-{name}", task_queue=CHORES, task_timeout=SILENCE
            )
            every = client.ScheduleSpec(intervals=[client.ScheduleIntervalSpec(timedelta(seconds=seconds))])
            policy = client.SchedulePolicy(client.ScheduleOverlapPolicy.SKIP, catchup_window=timedelta(seconds=10))
            try:
                await self.queue.client.create_schedule(f"reinlog-{name}", client.Schedule(action, every, policy))
            except client.ScheduleAlreadyRunningError:
                pass
            except RPCError as error:
                raise ConfigError(f"Cannot create the schedule reinlog-{name} in Temporal: {error}") from None
        shared: dict[str, Any] = {
            "max_heartbeat_throttle_interval": _BEAT,
            "graceful_shutdown_timeout": timedelta(days=1),
            "on_fatal_error": self._fail,  # `run` itself raises only once every activity has ended
        }
        # A frozen worker's open polls each swallow a task until that times out.
        shared |= dict.fromkeys(
            ("activity_task_poller_behavior", "workflow_task_poller_behavior"), PollerBehaviorSimpleMaximum(2)
        )
        workers = [
            Worker(
                self.queue.client,
                task_queue=RUNS,
                activities=[self._advance],
                max_concurrent_activities=self.options.max_runs,
                **shared,
            ),
            Worker(
                self.queue.client,
                task_queue=CHORES,
                activities=[self._chore],
                workflows=[SessionWorkflow, ChoreWorkflow],
                workflow_runner=UnsandboxedWorkflowRunner(),
                max_concurrent_workflow_tasks=8,  # more would time out in a queue behind a busy event loop
                max_cached_workflows=0,  # or a task would wait for the worker that had it last, which may be gone
                **shared,
            ),
        ]
        self._workers = {worker: asyncio.create_task(self._work(worker)) for worker in workers}
        await attempt(self.wake_unfinished)

    async def _work(self, worker: Worker) -> None:
        try:
            await worker.run()
        except Exception as error:
            await self._fail(error)

    async def _fail(self, error: BaseException) -> None:
        """Not for an outage, which Temporal's client waits out."""
        if not self.has_failed:
            log.error("Temporal has stopped this worker: %s", one_line(str(error.__cause__ or error), 300))
        self.has_failed = True
        self.should_stop.set()

    @activity.defn(name="advance")
    async def _advance(self, session_id: str, is_retry: bool) -> bool:
        # If only Temporal has lost sight of the run, it is still going here.
        if not (is_adopted := session_id in self._running):
            self._running[session_id] = asyncio.create_task(self._take_over(session_id, is_retry))
        task = self._running[session_id]
        try:
            await _beating(task)
        except asyncio.CancelledError:
            if (why := activity.cancellation_details()) and why.cancel_requested:
                await cancel(self.store, session_id)
                await _beating(task)
            raise
        if task.cancelled() or task.result() is None:
            # An error's text may quote a prompt or a result.
            raise ApplicationError("The run did not finish. The worker's log says why.")
        return task.result() or is_adopted

    async def _take_over(self, session_id: str, is_retry: bool) -> bool | None:
        """Whether there is more to do, or None after a failure."""
        try:
            if is_retry:  # its last worker may be frozen, and so alive as far as the store can tell
                with suppress(SessionError):
                    await self.store.evict(session_id)
            return await advance(self, session_id)
        except Exception as error:
            log.error(
                "Session %s is left to be tried again: %s",
                session_id,
                error,
                exc_info=not isinstance(error, ReinlogError),
            )
            return None
        finally:
            del self._running[session_id]

    @activity.defn(name="chore")
    async def _chore(self, name: str) -> None:
        for chore in self._timetable.get(name, (0, []))[1]:
            await _beating(asyncio.create_task(attempt(chore)))

    async def drain(self) -> None:
        self.queue.is_draining = True
        stopping = asyncio.gather(*(worker.shutdown() for worker, task in self._workers.items() if not task.done()))
        await wind_down(self._running, self.store, self.options.drain_seconds)
        with suppress(TimeoutError):  # Temporal may be down
            await asyncio.wait_for(stopping, 10)
