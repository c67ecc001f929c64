"""Samples episodes. `engine` holds the protocol, which `embedded` and `vllm` both follow."""
