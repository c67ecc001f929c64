import os

from vllm.v1.core.sched.scheduler import Scheduler


class CountingScheduler(Scheduler):
    """Writes a byte to a file for each drafted token that is accepted."""

    def update_from_output(self, scheduled, step):
        with open(os.environ["ACCEPTED_DRAFTS"], "ab") as file:
            file.write(bytes(sum(len(drawn[1:]) for drawn in step.sampled_token_ids)))
        return super().update_from_output(scheduled, step)
