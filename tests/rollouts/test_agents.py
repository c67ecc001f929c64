"""Users' agents, from their calls of the endpoint to the gradient."""

import asyncio
import json
import re
from dataclasses import replace

import pytest
import torch

from forge.config.schema import LossConfig
from forge.data.rows import Row
from forge.data.tokenizer import load_tokenizer
from forge.environments.handlers import AgentCode
from forge.errors import InputError
from forge.generation.engine import derive_seed
from forge.models.loading import weights_of
from forge.observability import metrics
from forge.rl import Batch, Episode, Group, PolicyObjective, Prompt, Slot
from forge.rl.advantages import with_advantages
from forge.training.trainer import Trainer
from forge.training.world import World
from tests import plain, tiny
from tests.data.formats import CHATML
from tests.environments import samples
from tests.generation.serving import ON_GPU, Serving
from tests.rollouts import agents
from tests.rollouts.roles import rollout_of, sampler_of, scripted
from tests.run.command import Command, read_lines, tiny_config

ALONE = World(0, 1, torch.device("cpu"))
ENGINES = ["torch", pytest.param("vllm", marks=pytest.mark.vllm)]


def config_of(name, *overrides):
    return tiny.config(f"agent={agents.__file__}:{name}", "trainer.dtype=float32", *overrides)


def save_caller(folder):
    """A random model that ends a turn after some six tokens, and calls a tool in about half of its turns."""
    samples.save_caller("llama", folder)
    stored = json.loads((folder / "tokenizer.json").read_text())
    for n in range(43, 50):
        call = f'<tool_call>{{"name":"look_up","arguments":{{"n":{n - 30}}}}}</tool_call>'
        stored["model"]["vocab"][call] = stored["model"]["vocab"].pop(f"w{n}")
    (folder / "tokenizer.json").write_text(json.dumps(stored))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [tiny.EOS, *range(50, 60)]}))
    return str(folder)


class Spy:
    """Keeps each call as the engine was given it, and what it sampled."""

    def __init__(self, engine):
        self._engine, self.calls = engine, []

    async def generate(self, request):
        completions = await self._engine.generate(request)
        self.calls += [(request.seed, request.prompt_ids, one.token_ids) for one in completions]
        return completions


def gradient_over_calls(model, calls):
    """DAPO's at age 0, where every ratio is 1, from each call alone. A call is its advantage, prompt and answer."""
    model.zero_grad()
    for advantage, prompt, answer in calls:
        logprobs = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        (-advantage * logprobs[range(len(answer)), answer].sum() / sum(len(call[2]) for call in calls)).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("engine", ["torch", pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.large])])
def test_gradients_equal_a_plain_reference_over_the_calls_as_they_were_made(tmp_path, engine):
    folder, log = save_caller(tmp_path), tmp_path / "log.jsonl"
    prompt = Prompt(Slot(1, 0), Row("w9 w8", None, {"log": str(log)}, ""), (1, 5, 9, 8, 3, 6))
    model, spec, played = plain.load(folder), tiny.spec(folder, max_tokens=500), {}

    async def play(config, spy):
        async with rollout_of(config, spec) as rollout:
            return await rollout(prompt.row, sampler := await sampler_of(prompt, config, spec, spy)), sampler.seed

    with Serving(engine, folder, dtype="float32") as serving:
        serving.run(serving.send(weights_of(model)))
        for name in ("summarises", "streams_and_calls_tools", "on_pydantic_ai"):
            config, spy = config_of(name, "group_size=6", "max_res_tokens=40"), Spy(serving.engine)
            played[name] = (*serving.run(play(config, spy)), spy.calls)

    trainer = Trainer(config, spec, ALONE, PolicyObjective(config))
    for name, (episodes, seed, calls) in played.items():
        assert not any(one.environment_failed for one in episodes), metrics.drain().notices
        group = with_advantages(Group(prompt, tuple(replace(one, reward=one.environment_reward) for one in episodes)))
        owners = {derive_seed(seed, i, turn): one for i, one in enumerate(group.episodes) for turn in range(30)}
        expected = gradient_over_calls(model, [(owners[own].advantage, *map(list, ids)) for own, *ids in calls])
        metrics.drain()
        trainer.lm.zero_grad()
        trainer.backward([group])
        plain.assert_same_tensors({key: p.grad for key, p in trainer.lm.model.named_parameters()}, expected)
        assert metrics.drain().results()["rl_trainer/gen_kl_error"] < 1e-6
        assert sum(one.targets for one in episodes) == sum(len(answer) for *_, answer in calls)
        assert len(group.samples) < len(calls), f"{name} continued no sample"
        assert name == "summarises" or any(m["role"] == "tool" for one in episodes for m in one.messages)

    # The summary and what follows it start samples of their own. Each prompt is what a server would make of it.
    episodes, _, calls = played["summarises"]
    assert min(len(one.samples) for one in episodes) >= 4 and len({one.response for one in episodes}) > 1
    tokenizer, stops = load_tokenizer(folder), {0, tiny.BOS, tiny.EOS, *range(50, 60)}  # No message shows these.
    sent = (tokenizer.apply_chat_template(one, add_generation_prompt=True)["input_ids"] for one in read_lines(log))
    seen, served = ({tuple(i for i in ids if i not in stops) for ids in own} for own in ((c[1] for c in calls), sent))
    assert seen == served


@pytest.mark.actors
@pytest.mark.parametrize("engine", ENGINES)
def test_a_run_trains_an_agent_on_policy_and_no_file_holds_a_key(tmp_path, engine):
    config = tiny_config(tmp_path, folder := save_caller(tmp_path / "caller"))
    (tmp_path / "data.jsonl").write_text(json.dumps({"prompt": "w7", "log": str(tmp_path / "log")}))
    overrides = (f"agent={agents.__file__}:summarises", "rewards=[environment]", "max_policy_age=0", "steps=2")
    overrides += (f"policy.engine={engine}", "trainer.dtype=float32", "loss.beta=0")
    proxy = {"http_proxy": "http://127.0.0.1:1", "no_proxy": "", "NO_PROXY": ""}  # Nothing listens there.
    run = Command(config, tmp_path / "run", *overrides, env={} if engine == "vllm" else proxy).finish()
    assert "temperature is overridden" in run.out and run.episodes("eval")
    for row in run.metrics()[1:]:
        assert row["rl_trainer/gen_kl_error"] < 1e-6 < row["rl_trainer/grad_norm"]
        assert row["environment/avg_turns"] == 6 and not row["environment/count_errors"]

    calls = []
    for line in (line for line in run.episodes() if line["step"] == 1):
        ids, start = line["prompt_ids"] + line["token_ids"], len(line["prompt_ids"])
        calls += [(line["advantage"], ids[:i], ids[i : i + 1]) for i, own in enumerate(line["loss_mask"], start) if own]
    norm = torch.cat([one.flatten() for one in gradient_over_calls(plain.load(folder), calls).values()]).norm()
    assert run.metrics()[1]["rl_trainer/grad_norm"] == pytest.approx(norm.item(), rel=1e-3 if ON_GPU else 1e-4)
    assert not [
        path for path in run.folder.rglob("*") if path.is_file() and re.search(rb"forge-[\w-]{32}", path.read_bytes())
    ]


def test_an_agent_that_fails_costs_only_its_own_episode(tmp_path):
    ways = [
        "works",
        "abstains",
        "raises",
        "raises at once",
        "hangs",
        "crashes",
        "answers",
        "overflows",
        "exits",
        "never calls",
    ]

    async def main():
        config = config_of("misbehaves", "group_size=1", "agent_timeout_s=4")
        async with scripted(tmp_path, CHATML, lambda _: "Hi<|im_end|>", config) as group:
            return [one for (one,) in await asyncio.gather(*(group(Row(way, None, {}, "")) for way in ways))]

    found = [
        (one.environment_reward, one.environment_failed, one.targets, one.truncated) for one in asyncio.run(main())
    ]
    failed = (None, True, 3, False)
    assert found[:4] == [(1, False, 3, False), (None, False, 3, False), failed, (None, True, 0, False)]
    assert found[4:] == [failed, failed, failed, (None, True, 3, True), failed, (None, True, 0, False)]


def test_a_row_s_template_variables_reach_an_agent_s_calls(tmp_path):
    async def main():
        template = CHATML + "{{ mood }}"
        async with scripted(tmp_path, template, lambda _: "<|im_end|>", config_of("misbehaves")) as group:
            await group(Row("works", None, {}, "", chat_template_kwargs={"mood": "glad"}))
            return group.tokenizer.decode(group.engine.requests[0].prompt_ids)

    assert asyncio.run(main()).endswith("glad")


def test_an_advantage_for_each_token_may_be_for_none():
    group = replace(group := tiny.group(1, [2]), episodes=(*group.episodes, Episode.of([])))
    config = LossConfig(advantage=f"{agents.__file__}:each_token")
    assert [one.advantage for one in with_advantages(group, config).episodes] == [1, 0]


def test_episodes_without_a_sample_change_no_gradient_and_a_step_of_them_has_none(model_folder):
    config, empty = tiny.config("loss.beta=0"), replace(Episode.of([]), advantage=-1.0)
    trainer = Trainer(config, tiny.spec(model_folder()), ALONE, PolicyObjective(config))
    first, second, *_ = plain.on_policy(model := plain.load(model_folder()), tiny.groups(), 1.0)
    groups = [replace(first, episodes=(empty,)), replace(second, episodes=(empty, *second.episodes))]
    trainer.backward(groups)
    actual = {name: parameter.grad for name, parameter in trainer.lm.model.named_parameters()}
    plain.assert_same_tensors(actual, plain.dapo_backward(model, [second])[1])
    trainer.lm.zero_grad()
    trainer.train_step(Batch(1, (groups[0],)))
    assert metrics.drain().results()["rl_trainer/grad_norm"] == 0


@pytest.mark.parametrize(
    ("name", "override", "message"),
    [
        ("has_its_own_client", "seed=0", "must take base_url and api_key"),
        ("summarises", "seed=0", "has a parameter log, which is neither"),
        ("misbehaves", "dataset.system_prompt=Hi", "would not reach the model"),
    ],
)
def test_an_agent_that_cannot_work_is_refused(name, override, message):
    with pytest.raises(InputError, match=message):
        AgentCode(config_of(name, override)).check(["question"])
