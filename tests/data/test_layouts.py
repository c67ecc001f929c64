import pytest

from forge.data.rows import read_rows
from forge.errors import InputError
from tests.data.files import as_table, pairs, saved

ASK = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "q"}]
REPLY = [{"role": "assistant", "content": "7"}]

LAYOUTS = {
    "GSM8K": ({"question": "q", "answer": "#### Work\n2 * 3 = <<2*3=6>>6\n#### -1,250"}, "q", "-1,250"),
    "a heading is no answer": ({"question": "q", "answer": "#### Work\nsix"}, "q", "#### Work\nsix"),
    "MATH with an answer": ({"problem": "q", "solution": r"$\boxed{2}$", "answer": "3"}, "q", "3"),
    "MATH": (
        {"problem": "q", "solution": r"\boxed{1}, $\boxed{\left\{\frac{1}{2}\right.}$"},
        "q",
        r"\left\{\frac{1}{2}\right.",
    ),
    "MATH with no braces": ({"problem": "q", "solution": r"So $\boxed 9$.", "answer": ""}, "q", "9"),
    "TRL": ({"prompt": "q", "completion": " 7"}, "q", " 7"),
    "TRL with a solution": ({"prompt": ASK, "solution": "$7$"}, ASK, "$7$"),
    "TRL conversation": ({"prompt": ASK, "completion": REPLY}, ASK, "7"),
    "TRL messages": ({"messages": ASK + REPLY + REPLY}, ASK, "7"),
    "earlier turns stay": ({"messages": ASK + REPLY + ASK[1:]}, ASK + REPLY + ASK[1:], None),
    "a capital hides no answer": ({"messages": [*ASK, {"role": "Assistant", "content": "7"}]}, ASK, "7"),
    "parts": ({"prompt": [{"role": "user", "content": [{"type": "text", "text": "q"}]}]}, ASK[1:], None),
    "verl": ({"prompt": ASK, "reward_model": {"style": "rule", "ground_truth": "007"}}, ASK, "007"),
    "verl, flattened": ({"prompt": ASK, "reward_model.ground_truth": "007"}, ASK, "007"),
    "a target is as typed": ({"prompt": "q", "target": r"\boxed{1} #### 2"}, "q", r"\boxed{1} #### 2"),
}


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_the_usual_layouts_need_no_config_and_keep_every_column(tmp_path, name, suffix):
    record, prompt, target = LAYOUTS[name]
    (row,) = read_rows(saved(tmp_path / f"d.{suffix}", [record]))
    assert (row.prompt, row.target) == (prompt, target)
    assert {key: row.columns[key] for key in record} == record


def test_messages_that_pandas_wrote_to_a_table_are_messages_still(tmp_path):
    assert pairs(saved(tmp_path / "d.csv", as_table([{"messages": ASK + REPLY}]))) == [(ASK, "7")]


def test_keys_reach_nested_columns_and_ignore_case_and_spaces(tmp_path):
    record = {"Word Problem": "q", "Extra Info": {"Gold": [1, 2]}}
    config = saved(tmp_path / "d.jsonl", [record], prompt_key="word problem", target_key="extra_info.gold")
    (row,) = read_rows(config)
    assert (row.prompt, row.target) == ("q", [1, 2])
    assert row.columns == record | {"word_problem": "q", "extra_info": {"Gold": [1, 2]}}
    config.target_key = "Extra Info.Golf"
    with pytest.raises(InputError, match=r"did you mean Extra Info\.Gold"):
        pairs(config)


@pytest.mark.parametrize(("key", "target"), [("answer", "1"), ("Answer", "2")])
def test_an_exact_key_chooses_between_two_spellings(tmp_path, key, target):
    assert pairs(saved(tmp_path / "d.csv", "prompt,answer,Answer\nq,1,2\n", target_key=key)) == [("q", target)]


def test_an_image_is_refused_and_not_dropped(tmp_path):
    content = [{"type": "image"}, {"type": "text", "text": "q"}]
    with pytest.raises(InputError, match=r"d\.jsonl:1: prompt has a placeholder for an image, and no image"):
        pairs(saved(tmp_path / "d.jsonl", [{"prompt": [{"role": "user", "content": content}]}]))
