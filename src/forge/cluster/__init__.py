"""The hosts of a run: their devices, the launchers that get them, and the workers that lend them over TLS."""
