"""A live run: everything around an algorithm's loop. One that samples from its policy has two sides:

rollouts, a task for each slot                      training, one loop
───────────────────────────────                     ──────────────────
admitted once the policy's version is               waits until every slot of
within max_policy_age of the step      ◀────┐       its step is in the buffer
             │                              │                  │
dataset → policy → reward → reference       │       train_step → push_weights → the next step
             │                              │                  │
           buffer ──────────────────────────┼───▶   update_weights → evaluation
                                            └────── the new version admits more slots
"""

from forge.run.algorithm import Algorithm
from forge.run.command import launch
from forge.run.run import Run

__all__ = ["Algorithm", "Run", "launch"]
