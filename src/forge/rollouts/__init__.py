"""How a group's episodes are made.

A `Rollout` runs in the controller, with a `sampler`. An episode with tools, an environment (`turns`) or an agent
(`agents`, behind the `endpoint`) runs in the environment role instead, and asks the controller for each completion.
"""
