"""Environments of the `verifiers` package: their tasks are a data source, and their rollouts a built-in agent."""

from forge.errors import InputError

try:
    import verifiers.v1.harnesses.utils.launch  # noqa: F401
except ImportError as error:
    raise InputError(
        f"a verifiers environment needs verifiers 0.4 ({error}); run pip install 'forge-rl[verifiers]'"
    ) from None
