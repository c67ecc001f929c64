"""The report in a real browser."""

import json
import shutil

import pytest

from forge.config.schema import Config, MixtureConfig
from forge.data.rows import Row
from forge.images import Image
from forge.observability.report import write_report
from forge.rl import Completion, Episode, Group, Prompt, Slot
from forge.run.folder import RunFolder
from tests.observability.runs import LAUNCHED, REWARD, episode, step_spans, write_lines, write_run
from tests.pictures import encoded, noise

sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect

MARKUP = '<script>window.ran=1</script><img src=x onerror="window.ran=1"><!--<script>$data&amp;'
CONTROLS, SPELLED = "\x1b[2J\x07\r\u202e", "\\x1b[2J\\x07\\x0d\\u202e"
QUIET = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"


@pytest.fixture(scope="module")
def browser():
    if not (path := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)):
        pytest.skip("needs chromium on PATH")
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET.split())


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report. The test fails if the page raises, breaks its own policy or asks for anything."""
    page, problems, file = browser.new_page(viewport={"width": 1280, "height": 800}), [], tmp_path / "page.html"
    page.on("pageerror", problems.append)
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: request.url.startswith((file.as_uri(), "data:")) or problems.append(request.url))

    def open_report(*folders):
        write_report(folders, file)
        page.goto(file.as_uri())
        expect(page.locator("#settings h2")).to_be_visible()
        return page

    open_report.problems = problems
    yield open_report
    page.close()
    assert not problems


def rows_of(page):
    return [" ".join(row.split()) for row in page.locator(".episode").all_inner_texts()]


def test_text_from_anywhere_stays_text(show, tmp_path):
    def text(place):
        return f"{place}:{MARKUP}{CONTROLS}\0\ud800"

    folder = write_run(tmp_path / f"run{MARKUP}{CONTROLS}".replace("/", ""), 1, state="failed", error=text("error"))
    (folder / "config.yaml").write_text(f"model: 'model:{MARKUP}'")
    write_lines(folder / "metrics.jsonl", [{"step": 1, text("rl_trainer/metric"): 1, "__proto__": 2}])
    write_lines(folder / "faults.jsonl", [{"time": LAUNCHED + 6, "step": 1, "kind": "failed", "text": text("fault")}])
    write_lines(folder / "warnings.jsonl", [{"time": LAUNCHED, "text": text("warning")}])
    call = {"function": {"name": text("tool"), "arguments": text("arguments")}}
    turns = [
        {"role": text("role"), "name": text("name"), "content": text("turn"), "reasoning_content": text("thought")}
    ]
    turns.append({"role": "assistant", "tool_calls": [call]})
    common = {"prompt": text("prompt"), "target": text("target")}
    episodes = [
        episode(messages=turns, rewards={text("reward"): 1}, **common),
        episode(response=text("response"), **common),
    ]
    write_lines(folder / "rollouts/step_000001.jsonl", episodes)

    page = show(folder)
    shown = page.inner_text("main")
    places = "error rl_trainer/metric fault warning prompt target response role name turn thought tool arguments reward"
    for place in places.split():
        assert f"{place}:{MARKUP}{SPELLED}\\x00\\ud800" in shown
    assert page.inner_text("h1") == f"run{MARKUP}{SPELLED}".replace("/", "") and f"model:{MARKUP}" in shown
    assert page.title().startswith("run<script>")
    assert page.evaluate("[window.ran, document.scripts.length, document.images.length]") == [None, 2, 0]
    assert page.evaluate("document.documentElement.scrollWidth") <= 1280


def test_the_policy_stops_any_script_or_image_but_the_pages_own(show, tmp_path):
    page = show(write_run(tmp_path))
    file = tmp_path / "page.html"
    (tmp_path / "x").write_text('<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9"/>')
    file.write_text(file.read_text().replace("<main>", f"<main>{MARKUP.partition('<!--')[0]}"))
    page.reload()
    expect(page.locator("h1")).to_be_visible()
    assert page.evaluate("window.ran") is None
    refusals = " ".join(problem for problem in show.problems if "Content Security Policy" in problem)
    assert all(word in refusals for word in ("inline script", "inline event handler", "image"))
    show.problems.clear()


def test_a_groups_image_is_shown_once_and_a_later_one_with_its_episode(show, tmp_path):
    first, later = (Image.of(encoded(noise(seed, size))) for seed, size in ((0, (400, 200)), (1, (30, 60))))
    (write_run(tmp_path, 1) / "thumbnails").mkdir()
    for image in (first, later):
        (tmp_path / "thumbnails" / f"{image.digest}.jpg").write_bytes(image.thumbnail())
    seen = ([first.described()], [first.described(), later.described(), {"digest": "../x", "path": MARKUP}])
    write_lines(tmp_path / "rollouts/step_000001.jsonl", [episode(images=own) for own in seen])
    page = show(tmp_path)
    expect(page.locator(".episode img")).to_have_js_property("naturalWidth", 30)
    expect(page.locator(".group > .images img")).to_have_js_property("naturalWidth", 192)
    assert MARKUP in page.inner_text(".episode .images")


def test_runs_overlay_and_each_has_its_own_details(show, tmp_path):
    low = write_run(tmp_path / "low", 3, {"seed": 1})
    high = write_run(tmp_path / "high", 5, {"seed": 2}, state="failed", error="error: out of memory")
    with (high / "metrics.jsonl").open("a") as file:
        file.write(f'{{"step": 6, "{REWARD}": null, "faults/count_skipped_steps": 1}}\n')
    page = show(low, high)

    reward = page.locator("#curves .chart").first
    expect(reward.locator("path.curve")).to_have_count(2)
    expect(reward.locator("line.mark")).to_have_count(1)
    heights = [dot.bounding_box()["y"] for dot in reward.locator("circle").all()]
    assert len(heights) == 8 and heights[:3] == heights[3:6] and heights[3:] == sorted(set(heights), reverse=True)
    reward.locator("circle").nth(1).hover(force=True)
    assert page.inner_text("#tip").splitlines() == ["step 2", "0.2 low", "0.2 high"]
    page.get_by_role("checkbox", name="low").uncheck()
    expect(reward.locator("path.curve")).to_have_count(1)

    assert page.inner_text("#settings .scroll tbody").split() == ["seed", "1", "2", "steps", "3", "5"]
    expect(page.locator("#faults")).to_contain_text("No faults")
    page.select_option("#picker select", "high")
    for words in ("out of memory", "1 skipped step", "not finite, at step 6"):
        expect(page.locator("#faults")).to_contain_text(words)

    expect(page.locator(".bottleneck")).to_contain_text("Waiting for generation is the bottleneck, at 60%")
    expect(page.locator("rect.training")).to_have_count(5)
    page.locator("rect.generation").first.hover()
    page.mouse.down()
    page.locator("rect.generation").nth(1).hover(force=True)
    page.mouse.up()
    expect(page.locator("rect.training")).to_have_count(1)
    page.get_by_role("button", name="Show all").click()
    expect(page.locator("rect.training")).to_have_count(5)

    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light
    page.click("#theme")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == light


def test_groups_show_their_rewards_advantages_and_turns(show, tmp_path):
    turns = [
        {"role": role, "content": text} for role, text in [("assistant", "add"), ("tool", "4"), ("assistant", "ok")]
    ]
    tokens = {"logprobs": [-1, None, None, -3], "policy_versions": [0, None, None, 1]}
    chat = episode(prompt=[{"role": "user", "content": "Sum"}], messages=turns, reward=None, **tokens)
    write_lines(write_run(tmp_path) / "rollouts/step_000001.jsonl", [chat])
    page = show(tmp_path)

    assert rows_of(page) == ["1 0 It is 4 2"] * 2 and "teach nothing" in page.inner_text(".group")
    page.get_by_label("Order").select_option("lowest reward")
    assert rows_of(page) == ["1 +1 It is 4 2", "0 -1 It is 30 2"]
    page.get_by_placeholder("Find text").fill("IS 30")
    expect(page.locator(".list button")).to_have_count(1)
    page.get_by_placeholder("Find text").fill("")
    page.locator("#groups select").first.select_option("1")
    assert rows_of(page) == ["no reward 0 2 turns assistant add tool 4 assistant ok 2"]
    assert page.locator(".episode td").last.get_attribute("title") == "mean log-prob -2, sampled by version 0 to 1"
    assert page.inner_text(".prompt").split() == ["user", "Sum", "target", "4"]


def test_a_conversation_is_shown_turn_by_turn_with_each_rewards_value(show, tmp_path):
    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a":2}'}}
    messages = [
        {"role": "assistant", "content": None, "reasoning_content": "Hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "4"},
        {"role": "system", "content": "Afresh"},
        {"role": "assistant", "content": "Four"},
    ]
    other = [
        messages[0],
        {"role": "tool", "name": "add", "content": "Overflow"},
        {"role": "assistant", "content": "No"},
    ]
    best = episode(episode=0, messages=messages, rewards={"exact": 1, "judge": 0.5})
    worst = episode(episode=1, messages=other, reward=0, rewards={"exact": 0, "judge": None}, reward_failed=True)
    write_lines(write_run(tmp_path, 1) / "rollouts/step_000001.jsonl", [best, best, worst])
    page = show(tmp_path)
    assert rows_of(page) == [
        '1 exact 1 judge 0.5 0 2 turns, 1 call assistant REASONINGHm CALLadd({"a": 2}) tool add 4 '
        "a new system message system Afresh assistant Four 4 in 2 samples",
        "0 failed exact 0 judge \N{EN DASH} 0 2 turns, 1 call No 2",
    ]
    expect(page.locator(".list .swatch")).to_have_count(2)
    page.get_by_placeholder("Find text").fill("overflow")
    assert ["Overflow" in row or "Afresh" in row for row in rows_of(page)] == [False, True]
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_a_slow_environment_has_its_lane_its_advice_and_its_errors(show, tmp_path):
    folder = write_run(tmp_path, 1, {"agent": "my.py:solve", "max_policy_age": 0})
    spans = [*step_spans(1, 0, generation=8), ["policy_perf/generate", 1, 0, 1], ["environment_perf/turn", 1, 1, 8]]
    write_lines(folder / "timeline.jsonl", [{"launched": LAUNCHED, "spans": spans}])
    write_lines(folder / "metrics.jsonl", [{"step": 1, "environment/count_errors": 2}])
    page = show(folder)
    expect(page.locator("text.lane")).to_have_text(["rollouts", "policy", "environment", "reward", "trainer"])
    expect(page.locator(".bottleneck")).to_contain_text("Waiting for the environment is the bottleneck, at 70%")
    expect(page.locator(".advice li")).to_contain_text(["max_policy_age=1"])
    expect(page.locator("#faults")).to_contain_text("2 environment errors")


def test_the_page_says_what_it_lacks(show, tmp_path):
    write_lines(tmp_path / "status.json", [{"state": "starting", "step": 0}])
    shown = show(tmp_path).inner_text("main")
    assert all(words in shown for words in ("no step has been recorded", "No timers", "No episodes"))
    write_lines(tmp_path / "metrics.jsonl", [{"step": 0}, {"step": 1}])
    assert "no metrics were recorded" in show(tmp_path).inner_text("main")
    write_lines(tmp_path / "metrics.jsonl", [{"step": step, REWARD: 0.5} for step in range(5000)])
    shown = show(tmp_path).inner_text("main")
    assert "of 5,000 steps, so a spike may be missing" in shown and "counted only in the steps" in shown


def test_an_sft_run_shows_its_losses_in_place_of_rewards(show, tmp_path):
    folder = write_run(tmp_path / "sft", 0, {"rows_per_step": 4})
    rows = [{"step": step, "rl_trainer/avg_sft_loss": 4 - step, "eval/avg_loss": 9 - step} for step in (1, 2)]
    write_lines(folder / "metrics.jsonl", rows)
    shown = show(folder).inner_text("main")
    assert "3 → 2" in shown and "8 → 7" in shown and "Validation loss" in shown and "Reward" not in shown


@pytest.mark.parametrize(
    ("metrics", "headlines", "others"),
    [
        (
            ["dpo/accuracy", "dpo/loss", "eval/avg_loss", "eval/dpo/accuracy"],
            ["dpo/loss", "Validation loss"],
            ["dpo/accuracy"],
        ),
        (["distill/kl", "rl_trainer/avg_grpo_loss", "rl_trainer/entropy"], ["distill/kl"], ["Entropy"]),
        ([REWARD, "distill/kl", "rl_trainer/avg_grpo_loss"], ["Reward"], ["distill/kl"]),
        (
            [REWARD, "policy/generate/truncated_fraction", "reward/evaluate_response/tied_group_fraction"],
            ["Reward"],
            ["Truncated episodes, as a share", "Zero-variance groups, as a share"],
        ),
        (
            [
                REWARD,
                f"eval/{REWARD}",
                "eval/hard/avg_reward",
                "eval/hard/pass@16",
                "eval/hard/pass@8",
                "eval/easy/pass@1",
                "eval/pass@4",
                "reward/sql/avg_total_reward",
                "reward_model/avg_batch_size",
            ],
            ["Reward", "Held-out reward: hard"],
            ["Held-out pass@4", "Held-out pass@16: hard", "Reward on sql"],
        ),
    ],
    ids=["dpo", "distill", "distill with rewards", "truncation and zero variance", "sets and sources"],
)
def test_headlines_and_curves_are_of_the_metrics_that_the_run_has(show, tmp_path, metrics, headlines, others):
    rows = [{"step": step, **dict.fromkeys(metrics, step)} for step in (1, 2)]
    write_lines(write_run(tmp_path, 0) / "metrics.jsonl", rows)
    page = show(tmp_path)
    tiles = [tile.splitlines() for tile in page.locator(".tiles .card").all_inner_texts()]
    assert tiles[1:-1] == [[f"{title}, first to last", "1 → 2"] for title in headlines]
    assert page.locator("#curves h3").all_inner_texts() == [*headlines, *others]
    expect(page.locator("#curves path.curve")).to_have_count(len(headlines + others))


def test_an_episode_of_any_number_of_samples_is_one_row_and_a_run_without_rewards_shows_none(show, tmp_path):
    def sample(version, logprobs):
        return Completion.of([1], [7] * len(logprobs), logprobs, [version] * len(logprobs)).sample

    episodes = (
        Episode((sample(0, [-1]), sample(1, [-2, -6])), response="both"),
        Episode((sample(0, [-1]),), response="one"),
        Episode((), reward_failed=True),
    )
    folder = RunFolder(Config(dataset=MixtureConfig("task:last_word"), output_dir=str(tmp_path / "run"), rewards=[]))
    folder.write_episodes("rollouts", 1, [Group(Prompt(Slot(1, 0), Row("Go", None, {}, ""), (1,)), episodes)])
    folder.release()
    page = show(tmp_path / "run")
    assert rows_of(page) == ["both 3 in 2 samples", "one 1", "empty 0 no sample"]
    last = json.loads((tmp_path / "run/rollouts/step_000001.jsonl").read_text().splitlines()[-1])
    assert (last["episode"], last["reward_failed"], last["prompt_ids"], last["token_ids"]) == (2, True, [], [])
    assert page.locator(".episode td").nth(1).get_attribute("title") == "mean log-prob -3, sampled by version 0 to 1"
    assert "reward" not in page.inner_text("#groups").lower()
