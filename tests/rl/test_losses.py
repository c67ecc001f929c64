import json
import sys
from pathlib import Path

import pytest

from apps.grpo.main import ALGORITHM
from forge.config.keys import validate
from forge.config.user_code import check_function
from forge.errors import InputError
from forge.run.preflight import preflight
from forge.run.resume import forbidden_changes
from tests import tiny
from tests.rl import example

OWN = Path(__file__).with_name("own_losses.py")
TRL = json.loads(Path(__file__).with_name("trl.json").read_text())["loss_then_gradients"]

# Worked out from each paper's formula on `example`: 4 episodes, of 3, 2, 1 and 4 tokens.
_LAST_RATIO = (2 * 1 * 0.7 * 1.1) ** (1 / 4)
WORKED = {
    "dapo": (
        (-2 - 2.5 - 2 * 1.28 + 0.8 + 1.5 - 0.25 + 1 + 0.5 + 0.4 + 0.55) / 10,
        [g / 10 for g in (-2, -2.5, 0, 0, 1.5, -0.25, 1, 0.5, 0, 0.55)],
        [2, 3, 8],
    ),
    "grpo": (
        ((-2 - 2.4 - 2.4) / 3 + (0.8 + 1.5) / 2 - 0.25 + (1 + 0.5 + 0.4 + 0.55) / 4) / 4,
        [g / 4 for g in (-2 / 3, 0, 0, 0, 1.5 / 2, -0.25, 1 / 4, 0.5 / 4, 0, 0.55 / 4)],
        [1, 2, 3, 8],
    ),
    "dr_grpo": (
        (-2 - 2.4 - 2.4 + 0.8 + 1.5 - 0.25 + 1 + 0.5 + 0.4 + 0.55) / 16,
        [g / 16 for g in (-2, 0, 0, 0, 1.5, -0.25, 1, 0.5, 0, 0.55)],
        [1, 2, 3, 8],
    ),
    "gspo": (
        (-2 * 1.0004 + 0.9997 - 0.25 + 0.5 * _LAST_RATIO) / 4,
        [0, 0, 0, 0, 0, -0.25 / 4, *[0.5 * _LAST_RATIO / 16] * 4],
        [0, 1, 2, 3, 4],
    ),
    "cispo": (
        (2 * 1 + 2.5 * 2 + 10 * 0.5 - 0.5 * 3 - 1.5 * 1 + 0.25 * 2 - 1 * 0.5 - 0.5 * 1.5 - 0.35 * 1 - 0.55 * 2) / 10,
        [g / 10 for g in (-2, -2.5, -10, 0.5, 1.5, -0.25, 1, 0.5, 0.35, 0.55)],
        [2],
    ),
}


@pytest.mark.parametrize("name", WORKED)
def test_each_loss_follows_its_papers_formula(name):
    loss, gradient, statistics = example.evaluate(f"loss.type={name}")
    assert [loss, *gradient] == pytest.approx([WORKED[name][0], *WORKED[name][1]], abs=1e-6)
    assert statistics["clip_fraction"].nonzero().flatten().tolist() == WORKED[name][2]


@pytest.mark.parametrize("overrides", TRL)
def test_each_loss_and_option_equals_trls(overrides):
    loss, gradient, _ = example.evaluate(*overrides.split())
    assert [loss, *gradient] == pytest.approx(TRL[overrides], abs=1e-6)


def test_each_side_of_the_clip_has_its_own_setting():
    _, gradient, _ = example.evaluate("loss.clip_low=0.4", "loss.clip_high=0.1")
    assert gradient == pytest.approx([g / 10 for g in (-2, 0, 0, 0, 1.5, -0.25, 1, 0.5, 0.35, 0.55)], abs=1e-6)


# The episodes' mean KL from the sampler is -0.77, 0.14, 0.69 and -0.11. The second and the last have lost.
@pytest.mark.parametrize(("threshold", "masked"), [(0, [3, 4]), (0.14, [3, 4]), (0.15, [])])
def test_only_an_episode_with_a_negative_advantage_that_is_too_far_off_policy_is_masked(threshold, masked):
    _, gradient, statistics = example.evaluate(f"loss.off_policy_mask_threshold={threshold}")
    assert gradient == pytest.approx([0 if n in masked else g for n, g in enumerate(WORKED["dapo"][1])], abs=1e-6)
    assert statistics["off_policy_masked_fraction"].nonzero().flatten().tolist() == masked


def test_the_gap_to_the_sampler_is_measured_with_truncated_weights_too():
    ratios = example.flat(example.RATIOS)
    for overrides in ((), ("loss.max_importance_weight=1.4",)):
        statistics = example.evaluate(*overrides)[2]
        assert statistics["gen_kl_error"].tolist() == pytest.approx((ratios - ratios.log() - 1).tolist(), abs=1e-5)
        assert statistics["token_mult_prob_error"].tolist() == pytest.approx(ratios.maximum(1 / ratios).tolist())
    assert statistics["truncated_weight_fraction"].nonzero().flatten().tolist() == [2, 4, 6]


@pytest.mark.parametrize("source", [OWN, "tests.rl.own_losses"])
def test_a_users_loss_is_given_one_episode_at_a_time(source):
    settings = ("loss.average=episodes", "loss.clip_low=3e-4", "loss.clip_high=4e-4")
    loss, gradient, _ = example.evaluate(f"loss.type={source}:sequence_level", *settings)
    assert [loss, *gradient] == pytest.approx([WORKED["gspo"][0], *WORKED["gspo"][1]], abs=1e-6)
    statistics = example.evaluate(f"loss.type={source}:exploring")[2]
    assert statistics["clip_fraction"].nonzero().flatten().tolist() == WORKED["dapo"][2]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("averaged", r"a value for each token, here of the shape \[3\], and returned the shape \[\]"),
        ("forgetful", "returned NoneType"),
        ("detached", "has no gradient"),
        ("misspelt", "fails on a trial episode: AttributeError.*log_probs"),
    ],
)
def test_a_broken_loss_is_refused_by_its_trial(name, message):
    with pytest.raises(InputError, match=message):
        example.evaluate(f"loss.type={OWN}:{name}")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("nowhere.py:f", "there is no file nowhere.py"),
        ("tests.rl.nowhere:f", "there is no module tests.rl.nowhere"),
        (":f", "must be written as file.py:name"),
        (f"{OWN}:explorng", "did you mean exploring"),
        ("tests.rl.own_losses:too_few", r"def too_few\(tokens, config\)"),
    ],
)
def test_a_loss_that_cannot_be_called_is_refused_before_any_process_starts(name, message):
    with pytest.raises(InputError, match=message):
        preflight(tiny.config(f"loss.type={name}"), ALGORITHM)


def test_the_check_of_a_loss_runs_none_of_its_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my_package").mkdir()
    Path("my_package/__init__.py").write_text("raise SystemExit")
    source = "from elsewhere import a\ndef b(x, y, z=1): ...\ndef c(x): ...\nc = wrap(c)\nif a:\n  def d(*x): ..."
    Path("my_package/losses.py").write_text(source)
    for name in "abcd":
        check_function(f"my_package.losses:{name}", "the loss", ("tokens", "config"))
    assert "my_package" not in sys.modules
    Path("my_package/losses.py").write_text("\ndef a(:")
    with pytest.raises(InputError, match=r"SyntaxError.*line 2"):
        check_function("my_package/losses.py:a", "the loss", ("tokens", "config"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("loss.type=gpso", "did you mean gspo"),
        ("loss.average=token", "did you mean tokens"),
        ("loss.advantage_scale=std", "loss.advantage_scale=std is not known"),
        ("loss.clip_low=2", "from 0 to 1"),
        ("loss.max_importance_weight=0.5", "at least 1"),
        ("loss.max_importance_weight=2 loss.clip_high=0.3", "takes the place of clipping"),
        ("dynamic_sampling.enabled=true group_size=1", "needs a group_size above 1"),
    ],
)
def test_settings_that_make_no_sense_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        validate(tiny.config(*overrides.split()))


def test_a_resume_compares_the_settings_that_nulls_stand_for():
    def changed(stored, *overrides):
        return [key for key in forbidden_changes({"loss": stored}, tiny.config(*overrides)) if key.startswith("loss")]

    assert not changed({"type": "dapo", "beta": 0.0, "clip_low": 0.2, "clip_high": 0.28})
    assert not changed({"type": "gspo", "clip_low": None}, "loss.type=gspo", "loss.clip_low=3e-4")
    assert changed({"type": "gspo", "clip_low": 0.2}, "loss.type=gspo") == ["loss.clip_low"]
