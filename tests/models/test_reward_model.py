import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tokenizers.processors import TemplateProcessing
from transformers import AutoModelForSequenceClassification

from forge.errors import InputError
from forge.models.reward_model import RewardModel
from forge.observability import metrics
from forge.rewards.functions import Problem, Response, parse_rewards
from forge.rewards.reward_model import find_reward_model
from tests import tiny
from tests.rewards.classifiers import plain_logits, save_classifier

ANSWERS = ["w9", "w10 w11 w12 w13 w14 w15 w16 w17 w18", "", "w9 </s> w10", "<unk>", "w9"]
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}
BART = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "init_std": 0.3}


def find(folder, **options):
    return find_reward_model(*parse_rewards([{"model": str(folder), "options": options}]))


def scored(folder, responses, problem=None, **options):
    group = [Response(one) if isinstance(one, str) else one for one in responses]
    return RewardModel(find(folder, **options)).score([(problem or Problem("w7 w8", None), group)])[0]


def assert_reads(folder, outcomes, texts):
    assert [one.value for one in outcomes] == pytest.approx([plain_logits(folder, one)[0] for one in texts], abs=1e-4)


@pytest.mark.parametrize(
    ("family", "settings", "is_batched"),
    [
        ("llama", {}, True),
        ("llama", {"pad_token_id": tiny.EOS}, True),
        ("qwen3", {"pad_token_id": 62}, True),
        ("gpt2", {"pad_token_id": -1}, True),
        ("bert", {"pad_token_id": 0}, True),
        ("fnet", {"pad_token_id": 0}, False),
        ("bart", {"pad_token_id": 0, "decoder_attention_heads": 2} | BART, False),
        ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 14}, False),
    ],
)
def test_a_score_is_that_of_plain_transformers_for_the_text_alone(tmp_path, family, settings, is_batched):
    folder, prompts = save_classifier(tmp_path, family, **settings), ["w7 w8", "w20"]
    groups = [(Problem(prompt, None), [*map(Response, ANSWERS)]) for prompt in prompts]
    for prompt, outcomes in zip(prompts, RewardModel(find(folder)).score(groups), strict=True):
        assert_reads(folder, outcomes, [f"<s> user w63 {prompt} </s> assistant w63 {one} </s>" for one in ANSWERS])
    assert metrics.drain().results()["reward_model/avg_batch_size"] == (10 if is_batched else 1)


def test_without_a_template_the_text_has_one_bos_and_is_read_at_its_last_token(tmp_path):
    folder = save_classifier(tmp_path, template=None)
    for prompt in ("w7 ", "<s> w7 "):
        assert_reads(folder, scored(folder, ANSWERS, Problem(prompt, None)), [f"<s> w7 {one}" for one in ANSWERS])
    assert_reads(folder, scored(folder, ANSWERS, input="response"), [f"<s> {one}" for one in ANSWERS])
    with pytest.raises(InputError, match="has no chat template"):
        scored(folder, ANSWERS, input="chat")


def test_an_encoder_reads_the_prompt_and_the_response_as_a_pair(tmp_path):
    folder, tokenizer = save_classifier(tmp_path, "bert", None, pad_token_id=0), tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "<s> $A <end>", "<s> $A <end> $B:1 <end>:1", [("<s>", tiny.BOS), ("<end>", tiny.END)]
    )
    tokenizer.chat_template, tokenizer.sep_token = None, "<end>"
    tokenizer.save_pretrained(folder)
    settings = json.loads((path := tmp_path / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(settings | {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}))
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    ids, types = torch.tensor([[1, 7, 8, 3, 9, 3]]), torch.tensor([[0, 0, 0, 0, 1, 1]])
    assert scored(folder, ANSWERS)[0].value == pytest.approx(model(ids, token_type_ids=types).logits.item(), abs=1e-4)


def test_it_reads_every_turn_and_by_default_no_reasoning(tmp_path):
    folder, thought = save_classifier(tmp_path), "<think> w30 </think> w31"
    turns = [{"role": role, "content": thought} for role in ("assistant", "user", "assistant")]
    responses, problem = [Response(thought, messages=turns, answer="w31")], Problem("w7", None, system="w8")
    text = "user w63 w7 </s> assistant w63 {0} </s> user w63 {1} </s> assistant w63 {0} </s>"
    assert_reads(folder, scored(folder, responses, problem), ["<s> system w63 w8 </s> " + text.format("w31", thought)])
    outcomes = scored(folder, responses, problem, reasoning=True, system=False)
    assert_reads(folder, outcomes, ["<s> " + text.format(thought, thought)])


@pytest.mark.parametrize(
    ("start", "response", "whole"),
    [("w8", Response(" w9"), "w8 w9"), ("<think> w8", Response(" w30 </think> w9", answer="w9"), "w9")],
)
def test_a_started_turn_and_its_response_are_one_turn(tmp_path, start, response, whole):
    folder, prompt = save_classifier(tmp_path), [{"role": "user", "content": "w7"}]
    outcomes = scored(folder, [response], Problem([*prompt, {"role": "assistant", "content": start}], None))
    assert_reads(folder, outcomes, [f"<s> user w63 w7 </s> assistant w63 {whole} </s>"])


@pytest.mark.parametrize(("family", "context"), [("llama", 64), ("roberta", 63)])
def test_a_text_beyond_the_context_fails_alone(tmp_path, family, context):
    folder = save_classifier(tmp_path, family, pad_token_id=0)
    fits, too_long = scored(folder, ["w9 " * (context - 1), "w9 " * context], input="response")
    assert_reads(folder, [fits], ["<s>" + " w9" * (context - 1)])
    assert too_long.error == f"the text has {context + 1} tokens, and the model reads from 1 to {context}"


def test_a_conversation_that_the_template_refuses_is_a_failure(tmp_path):
    folder = save_classifier(tmp_path, template="{{ raise_exception('roles must alternate') }}")
    assert "roles must alternate" in scored(folder, ["w9"])[0].error


@pytest.mark.parametrize("problem_type", [None, "multi_label_classification"])
def test_of_several_labels_the_named_one_s_probability_is_the_score(tmp_path, problem_type):
    labels = {"id2label": {0: "bad", 1: "fair", 2: "good"}, "num_labels": 3, "problem_type": problem_type}
    logits = torch.tensor(plain_logits(folder := save_classifier(tmp_path, **labels), "<s> w9"))
    expected = (logits.sigmoid() if problem_type else logits.softmax(0))[2].item()
    for label in ("good", 2):
        assert scored(folder, ["w9"], label=label, input="response")[0].value == pytest.approx(expected, abs=1e-5)
    for label, message in ((None, "needs options.label.* bad, fair, good"), ("god", "did you mean good"), (3, "no")):
        with pytest.raises(InputError, match=message):
            find(folder, label=label)


def test_a_model_whose_head_would_be_random_is_refused(model_folder, tmp_path):
    with pytest.raises(InputError, match="is a LlamaForCausalLM, not a sequence classifier"):
        find(model_folder())
    folder = Path(shutil.copytree(model_folder(), tmp_path / "renamed"))
    settings = json.loads((folder / "config.json").read_text())
    settings |= {"architectures": ["LlamaForSequenceClassification"], "num_labels": 1}
    (folder / "config.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match="hold no head for num_labels=1"):
        find(folder)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(InputError, match=r"lacks score\.weight"):
        scored(folder, ["w9"])
    (folder / "pytorch_model.bin").unlink()
    with pytest.raises(InputError, match=r"the reward renamed: model=.* has no weights$"):
        find(folder)
