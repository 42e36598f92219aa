"""What Temporal runs. It sees a run's id and status, and nothing else of it.

Paused runs replay this code for as long as they wait, so a change to it needs `workflow.patched`.
"""

from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

WORKFLOW, ADVANCE, WAKE = "crewrt.run", "crewrt.advance", "wake"

_RETRY = RetryPolicy(initial_interval=timedelta(milliseconds=100), maximum_interval=timedelta(seconds=5))


@workflow.defn(name=WORKFLOW, sandboxed=False)
class RunWorkflow:
    def __init__(self) -> None:
        self._is_woken = False

    @workflow.run
    async def run(self, run_id: str, heartbeat_timeout: float) -> str:
        while not workflow.info().is_continue_as_new_suggested():
            self._is_woken = False
            status: str = await workflow.execute_activity(
                ADVANCE,
                run_id,
                start_to_close_timeout=timedelta(days=365),
                heartbeat_timeout=timedelta(seconds=heartbeat_timeout),
                retry_policy=_RETRY,
            )
            if status == "paused":
                await workflow.wait_condition(lambda: self._is_woken)
            elif not self._is_woken:
                return status
        workflow.continue_as_new(args=[run_id, heartbeat_timeout])

    @workflow.signal(name=WAKE)
    def wake(self) -> None:
        self._is_woken = True
