"""The check of chat templates passes Forge as it is, and fails each kind of fault that is planted in it."""

from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest

from benchmarks import chat_templates
from forge.data.masking import Example, Masker
from forge.data.templating import Template
from forge.data.transcript import Transcript
from forge.errors import InputError

TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


@pytest.fixture
def check(tmp_path):
    (tmp_path / "own.jinja").write_text(TEMPLATE)
    return lambda: chat_templates.main([str(tmp_path)])


def refuse(*_):
    raise InputError("no")


FAULTS = {
    "a second generation prompt": (Template, "prompt", lambda text: text + "<|start|>assistant\n"),
    "an untrue refusal": (Template, "answered", refuse),
    "no end of turn": (Masker, "_tokenised", lambda own: [Example(e.token_ids[:-1], e.loss_mask[:-1]) for e in own]),
    "a mask too early": (Masker, "_tokenised", lambda own: [replace(e, loss_mask=early(e.loss_mask)) for e in own]),
    "only the last answer": (Masker, "_chat", lambda own: [replace(one, answers=one.answers[-1:]) for one in own]),
    "sampled ids encoded again": (Transcript, "_extended", lambda _: None),
    "a token lost between turns": (Transcript, "_extended", lambda ids: ids[:-1]),
    "a call that is not seen": (Transcript, "_with_ids", lambda calls: calls[1:]),
}


def early(mask):
    return mask | np.append(mask[1:], False)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails(check, monkeypatch, fault):
    owner, name, spoil = FAULTS[fault]
    assert check() == 0
    right = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: spoil(right(*arguments)))
    assert check() == 1


def test_text_that_the_template_drops_fails_unless_it_is_refused(check, monkeypatch):
    monkeypatch.setattr(Template, "_check", lambda *_, **__: None)
    assert check() == 1


@pytest.mark.skipif(not find_spec("trl"), reason="reads the templates in TRL's wheel")
def test_real_templates_of_each_family_pass(capsys):
    families = (
        "cohere2 deepseek_r1_distill deepseekv3 deepseekv3_v5 deepseekv4_1_flash diffusion_gemma gemma gemma3 gemma4 "
        "glm4moe glm5 gptoss idefics3 inkling laguna lfm2 lfm2_2_5 llama3 llama3_1 llava_next mistral mistral_large_4 "
        "muse_glimmer muse_spark nemotron_3_nano olmo3_instruct olmo3_think phi3 phi4 qwen2_5 qwen3 qwen3_5_think "
        "qwen3_coder smollm2 smolvlm"
    )
    assert chat_templates.main([f"--only=^({families.replace(' ', '|')})$"]) == 0
    (completed,) = (line.split()[-3:] for line in capsys.readouterr().out.splitlines() if line.startswith("ok "))
    assert completed == [str(len(families.split()))] * 3
