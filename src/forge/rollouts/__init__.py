"""How a group's episodes are made: the sampler that a rollout is given, and the rollouts that Forge has."""
