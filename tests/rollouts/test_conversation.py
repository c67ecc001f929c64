"""Episodes of several turns, from the engine to the gradient."""

import asyncio
import json
from dataclasses import replace

import pytest
import torch

from forge.config.schema import EnvironmentConfig
from forge.data.rows import Row
from forge.models.loading import weights_of
from forge.observability import metrics
from forge.rl import Batch, Completion, Episode, Group, PolicyObjective, Prompt, Slot
from forge.training.trainer import Trainer
from tests import plain, tiny
from tests.data.formats import CHANNELS, CHATML, OPENS_THINK
from tests.environments import samples
from tests.generation.serving import ON_GPU, Serving
from tests.rollouts.roles import rollout_of, sampler_of, scripted
from tests.run.command import Command, tiny_config
from tests.training.test_trainer import ALONE

SETTINGS = EnvironmentConfig([f"{samples.__file__}:look_up"], f"{samples.__file__}:Countdown", max_turns=3, workers=1)


async def roll_out(prompt, config, spec, engine):
    async with rollout_of(config, spec) as rollout:
        (sampler := await sampler_of(prompt, config, spec, engine)).seed = 3
        return await rollout(prompt.row, sampler)


def sequence(episode):
    """All the ids of an episode, whose turns must make one sample."""
    (sample,) = episode.samples
    return sample.token_ids.tolist()


@pytest.mark.skipif(ON_GPU, reason="compares in float32")
def test_turns_replay_exactly_with_their_routing_and_do_not_depend_on_their_company(tmp_path):
    folder = samples.save_caller("qwen3_moe", tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [*range(2, 12)]}))
    prompt = Prompt(Slot(1, 0), Row("w9", None, {}, ""), (1, 0, 5, 9, 3, 6))
    config = replace(
        tiny.config("trainer.router_replay=true", "group_size=8", "max_res_tokens=60"), environment=SETTINGS
    )

    with Serving("torch", folder, router_replay=True) as serving:
        serving.run(serving.send(weights_of(plain.load(folder))))
        singly = replace(config, environment=replace(SETTINGS, max_episodes=1))
        episodes, apart = (
            serving.run(roll_out(prompt, one, tiny.spec(folder), serving.engine)) for one in (config, singly)
        )
    assert [sequence(one) for one in episodes] == [sequence(one) for one in apart]
    assert {message["role"] for one in episodes for message in one.messages} == {"assistant", "tool", "user"}
    assert {one.truncated for one in episodes} == {False, True} and all(
        len(sequence(one)) <= 6 + 60 for one in episodes
    )

    trainer = Trainer(config, tiny.spec(folder), ALONE, PolicyObjective(config))
    trainer.train_step(Batch(1, (Group(prompt, tuple(replace(one, advantage=1.0) for one in episodes)),)))
    results = metrics.drain().results()
    assert results["rl_trainer/gen_kl_error"] < 1e-9 and results["moe/rerouted_fraction"] == 0


def play(folder, template, turns, environment, tools=(), variables=None, offers=None, **of_row):
    """The episode in which the model says these turns, and the text of all of its ids."""
    settings = EnvironmentConfig(list(tools), f"{samples.__file__}:{environment}", max_turns=len(turns), workers=1)
    config = tiny.config("group_size=1", "max_res_tokens=2000")
    config = replace(config, environment=settings, chat_template_kwargs=variables or {})

    async def main():
        async with scripted(folder, template, turns, config) as group:
            (episode,) = await group(Row("Guess.", "18", {}, "", offers, **of_row))
            return episode, group.tokenizer.decode(episode.samples[-1].token_ids)

    return asyncio.run(main())


@pytest.mark.parametrize(
    ("template", "turn"),
    [
        (CHATML, "<think>Not 3.</think>\n\n{}<|im_end|>"),
        (OPENS_THINK, "Not 3.\n</think>\n\n{}<|im_end|>"),
        (
            CHANNELS,
            "<|channel|>analysis<|message|>Not 3.<|end|><|start|>assistant<|channel|>final<|message|>{}<|return|>",
        ),
    ],
)
def test_an_environment_gets_a_thinking_model_s_answer(tmp_path, template, turn):
    episode, _ = play(tmp_path, template, [turn.format(9), turn.format(18)], "Guessing")
    assert (episode.environment_reward, episode.messages[1]["content"]) == (1, "Higher.")
    assert (episode.answer, episode.reasoning) == ("18", "Not 3.")


def test_a_step_gets_the_parts_that_it_names_and_no_answer_from_unfinished_reasoning(tmp_path):
    episode, _ = play(tmp_path, OPENS_THINK, ["Hm.</think>9<|im_end|>", "18<|im_end|>", "<|im_end|>"], "Echo")
    assert [message["content"] for message in episode.messages[1::2]] == ["9|Hm.|Hm.</think>9", "|18|18"]


def test_a_row_s_tools_and_variables_reach_every_turn_and_no_other_tool_runs(tmp_path):
    names = "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    header = names + " {{ mood }}{{ pace }}:"
    history = CHATML.replace(
        "{{ m.content }}", "{% if m.role == 'assistant' %}" + header + "{% endif %}{{ m.content }}"
    )
    template = names + history + "{% if add_generation_prompt %}" + header + "{% endif %}"
    calls = [{"name": "look_up", "arguments": {"n": 7}}, {"name": "calculator", "arguments": {"expression": "1"}}]
    turns = [*(f"<tool_call>{json.dumps(call)}</tool_call><|im_end|>" for call in calls), "9<|im_end|>", "18<|im_end|>"]
    episode, text = play(
        tmp_path,
        template,
        turns,
        "Guessing",
        tools=[*SETTINGS.tools, "calculator"],
        variables={"mood": "sad", "pace": "!"},
        chat_template_kwargs={"mood": "glad"},
        offers=[{"type": "function", "function": {"name": "look_up"}}],
    )
    assert text.count("<|im_start|>assistant\nlook_up glad!:") == 4
    said = [message["content"] for message in episode.messages[1::2]]
    assert said == ["w7 w8", "Error: there is no tool calculator; there is look_up", "Higher."]


@pytest.mark.actors
@pytest.mark.parametrize("engine", ["torch", pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.large])])
def test_a_base_model_stops_at_the_template_s_end_of_turn_and_at_a_stop_string(tmp_path, engine):
    tiny.save_model("llama", folder := tmp_path / "base")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": tiny.EOS}))
    overrides = (f"policy.engine={engine}", "policy.sampling_params.stop=[w20]", "max_res_tokens=60", "group_size=16")
    run = Command(tiny_config(tmp_path, str(folder)), tmp_path / "run", *overrides, "steps=1").finish()
    finished = [episode for episode in run.episodes() if not episode["truncated"]]
    assert {episode["token_ids"][-1] for episode in finished} == {tiny.EOS, tiny.END, 20}
    for episode in finished:
        *before, last = episode["token_ids"]
        assert not {tiny.EOS, tiny.END, 20} & {*before}
        said = [*before, last] if last == 20 else before
        assert episode["response"].split() == [tiny.WORDS[token] for token in said if token != tiny.BOS]


def test_observations_are_read_and_carry_no_loss(model_folder):
    group, model = tiny.group(3, [5]), plain.load(model_folder())
    sampled = group.samples[0].target_ids.tolist()
    ids = [*group.prompt.token_ids, *sampled[:2], 20, 21, 22, *sampled[2:4], 23, sampled[4]]
    scored = model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]][[2, 3, 7, 8, 10]]
    (-1.5 * scored.mean()).backward()

    turns = [(3, 5, scored[:2]), (8, 10, scored[2:4]), (11, 12, scored[4:])]
    turns = [Completion.of(ids[:start], ids[start:stop], own.tolist(), [0] * len(own)) for start, stop, own in turns]
    episode = replace(Episode.of(turns), advantage=1.5)
    assert sequence(episode) == ids
    trainer = Trainer(config := tiny.config(), tiny.spec(model_folder()), ALONE, PolicyObjective(config))
    trainer.backward([replace(group, episodes=(episode,))])
    actual, expected = ({name: p.grad for name, p in one.named_parameters()} for one in (trainer.lm.model, model))
    plain.assert_same_tensors(actual, expected)


@pytest.mark.actors
@pytest.mark.parametrize("engine", ["torch", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_a_multi_turn_run_is_on_policy(tmp_path, engine):
    folder = samples.save_caller("llama", tmp_path / "caller")
    environment = f"environment={{tools: ['{SETTINGS.tools[0]}'], fn: '{SETTINGS.fn}', workers: 1}}"
    overrides = (environment, "rewards=[environment]", "max_res_tokens=120", "max_policy_age=0", "steps=3")
    overrides += (f"policy.engine={engine}", "trainer.dtype=float32", "loss.beta=0")
    run = Command(tiny_config(tmp_path, folder), tmp_path / "run", *overrides).finish()
    for row in run.metrics()[1:]:
        assert row["rl_trainer/gen_kl_error"] < 1e-6 < row["rl_trainer/grad_norm"]
        assert row["environment/avg_turns"] > 1.5 and row["environment/count_tool_calls"] > 0

    model = plain.load(folder)
    for episode in (episode for episode in run.episodes() if episode["step"] == 1):
        assert episode["prompt_ids"][:2] == [tiny.BOS, 0]  # The tool's name is no word of this vocabulary.
        assert [logprob is not None for logprob in episode["logprobs"]] == episode["loss_mask"]
        expected = plain.logprobs(model, episode["prompt_ids"], episode["token_ids"])
        sampled = [logprob for logprob in episode["logprobs"] if logprob is not None]
        assert sampled == pytest.approx(expected[torch.tensor(episode["loss_mask"]).bool()].tolist(), abs=2e-3)
