"""Training programs, each an algorithm and its recipes."""

BUNDLED = ("grpo", "sft", "dpo", "distill")
"""A recipe that is named without its app is that of the first to have it. Other programs here are a user's code."""
