import re
from pathlib import Path

import pytest

from forge.config.loading import _all_keys, build, parse_override
from forge.config.other_trainers import TABLE, explain_key
from forge.errors import InputError
from forge.run.algorithm import apps, find_algorithm

SCHEMAS = {app: find_algorithm(app)[0].schema for app in apps()}
KEYS = {app: dict(_all_keys(schema)) for app, schema in SCHEMAS.items()}


@pytest.mark.parametrize(
    ("override", "app", "message"),
    [
        ("learning_rate=1e-6", "grpo", r"unknown key learning_rate; Forge's is trainer.optimizer.lr\.$"),
        ("actor_rollout_ref.rollout.n=8", "grpo", "unknown key actor_rollout_ref.rollout.n; Forge's is group_size"),
        ("data={seed: 1, train_batch_size: 8}", "grpo", r"data.train_batch_size; Forge's is prompts_per_step\."),
        ("data.train_batch_size=8", "sft", r"Forge's is rows_per_step\."),
        ("trainer.save_freq=5", "sft", "Forge's is checkpoint.every. In steps"),
        ("trainer.lora.r=8", "grpo", "Forge's is trainer.lora.rank"),
        ("packing=true", "sft", "unknown key packing. Not needed"),
        ("num_generations=8", "sft", "this algorithm has no such setting$"),
        ("actor_rollout_ref.rollout.val_kwargs.n=8", "grpo", "unknown key actor_rollout_ref; (?!Forge)"),
        ("trainer.optimizer.epsilon=1e-8", "grpo", "did you mean eps"),
    ],
)
def test_the_error_for_another_trainers_key_gives_forges(override, app, message):
    with pytest.raises(InputError, match=message):
        build(SCHEMAS[app], [parse_override(override)])


@pytest.mark.parametrize("app", SCHEMAS)
def test_every_name_leads_to_its_own_row_and_never_to_a_key_that_the_algorithm_lacks(app):
    for row in TABLE:
        for name in set(f"{row.trl} {row.verl}".split()) - KEYS[app].keys():
            advice, own = explain_key("", name, 1, KEYS[app]).removeprefix(f"unknown key {name}"), KEYS[app].keys()
            assert {key for key in row.forge.split() if f" {key}" in advice} == own & set(row.forge.split()), name
            assert row.note in advice or "no such setting" in advice, name


def test_every_forge_key_in_the_table_exists():
    assert not {key for row in TABLE for key in row.forge.split()}.difference(*KEYS.values())


def test_the_page_has_the_same_table():
    lines = (Path(__file__).parents[2] / "docs/migrating.md").read_text().partition("## torchforge")[0].splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if "`" in line and line[0] == "|"]
    assert [(*(re.sub("[`,]", "", cell) for cell in row[:3]), row[3]) for row in rows] == list(TABLE)
