from dataclasses import dataclass, replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from forge.generation.decode_attention import DecodeAttention
from forge.generation.decode_schedule import schedule
from forge.models.attention import Layer

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The interpreter has no bfloat16. In 16 bits teams are larger.
DTYPES = [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu) if DEVICE.type == "cuda" else torch.half]
# The interpreter takes about a second for a step.
EXAMPLES, LONGEST = (60, 3000) if torch.cuda.is_available() else (6, 150)


@dataclass
class Step:
    """A decode step's pages. Page 0 is what vLLM leaves where it has freed one."""

    page: int
    pages: list[list[int]]
    lengths: list[int]

    def table(self):
        width = max(map(len, self.pages)) + 1
        return torch.tensor([own + [0] * (width - len(own)) for own in self.pages], dtype=torch.int32, device=DEVICE)

    def places(self, row, window):
        """The page and the offset of each token that a row attends to."""
        tokens = torch.arange(max(0, self.lengths[row] - (window or self.lengths[row])), self.lengths[row])
        return torch.tensor(self.pages[row], dtype=torch.long)[tokens // self.page], tokens % self.page


@st.composite
def steps(draw, page, window):
    """Ragged groups after a system prompt, in any order, with rows that were preempted and rows that only pad."""
    taken, rows = iter(range(1, 1 << 30)), []

    def fresh(tokens):
        return [next(taken) for _ in range(-(-tokens // page))]

    system = fresh(draw(st.sampled_from([0, 70])))
    for size in draw(st.lists(st.sampled_from([1, 2, 3, 9]), min_size=1, max_size=3)):
        prompt = system + fresh(draw(st.integers(0, LONGEST)))
        for _ in range(size):
            own = list(prompt)
            if draw(st.integers(0, 4)) == 4:  # Preempted: it computed some of the prompt's pages again.
                start, stop = sorted(draw(st.integers(0, len(own))) for _ in range(2))
                own[start:stop] = fresh((stop - start) * page)
            length = len(own) * page + (answer := draw(st.integers(1, LONGEST // 2)))
            own += fresh(answer)
            freed = draw(st.integers(0, max(0, length - (window or length)) // page))
            rows.append(([0] * freed + own[freed:], length))
    rows = draw(st.permutations(rows + [([], 0)] * draw(st.integers(0, 2))))
    return Step(page, *map(list, zip(*rows, strict=True)))


def plain_attention(query, keys, values, layer):
    """One sequence in float32: [heads, dim] against [tokens, key heads, dim]."""
    keys, values = (held.float().repeat_interleave(len(query) // held.shape[1], 1) for held in (keys, values))
    scores = (query.float() * keys).sum(-1).T * layer.scale
    scores = scores if layer.softcap is None else layer.softcap * torch.tanh(scores / layer.softcap)
    scores = scores if layer.sinks is None else torch.cat([scores, layer.sinks[:, None]], 1)
    return (scores.softmax(-1)[:, : len(keys)].T[..., None] * values).sum(0)


def filled_cache(step, window, key_heads, widths, dtype):
    """Keys beside values, as vLLM has them, and NaN wherever no row may look."""
    shape = (1 + max(map(max, filter(None, step.pages))), step.page, key_heads, sum(widths))
    is_read = torch.zeros(shape[:2], dtype=torch.bool, device=DEVICE)
    for row in range(len(step.pages)):
        is_read[step.places(row, window)] = True
    return (
        torch.randn(shape, device=DEVICE).masked_fill(~is_read[..., None, None], torch.nan).to(dtype).split(widths, -1)
    )


def assert_is_plain_attention(actual, step, query, keys, values, layer):
    for row, (own, output) in enumerate(zip(query, actual, strict=True)):
        places = step.places(row, layer.window)
        expected = plain_attention(own, keys[places], values[places], layer)
        tolerances = {"rtol": 0, "atol": 2e-5} if query.dtype == torch.float32 else {"rtol": 0.01, "atol": 0.01}
        torch.testing.assert_close(output.float(), expected, **tolerances)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("page", "heads", "key_heads", "widths", "window", "softcap", "sinks"),
    [
        (16, 4, 2, [128, 128], None, None, False),
        (1, 3, 1, [24, 16], 200, 2.0, False),
        (16, 8, 1, [64, 64], 128, None, True),
        pytest.param(16, 64, 8, [128, 128], None, None, False, marks=pytest.mark.gpu),
        pytest.param(1, 28, 4, [128, 128], 2048, None, False, marks=pytest.mark.gpu),
        pytest.param(544, 8, 2, [256, 256], None, None, False, marks=pytest.mark.gpu),
        pytest.param(1, 4, 4, [192, 128], None, None, False, marks=pytest.mark.gpu),
        pytest.param(1, 32, 2, [512, 512], None, None, False, marks=pytest.mark.gpu),
    ],
)
@settings(max_examples=EXAMPLES)
@given(data=st.data())
def test_it_equals_plain_attention(dtype, page, heads, key_heads, widths, window, softcap, sinks, data):
    step = data.draw(steps(page, window))
    torch.manual_seed(0)
    keys, values = filled_cache(step, window, key_heads, widths, dtype)
    query = torch.randn(len(step.pages), 2 * heads, widths[0], device=DEVICE).to(dtype)[:, :heads]
    layer = Layer(2 / widths[0] ** 0.5, window, softcap, torch.randn(heads, device=DEVICE) if sinks else None)
    order = torch.randperm(len(query), device=DEVICE)
    attention = DecodeAttention(step.table()[order], torch.tensor(step.lengths, device=DEVICE), order.argsort())
    assert_is_plain_attention(attention(query, keys, values, layer), step, query, keys, values, layer)


def groups_of(sizes, prompt, answer, page=16):
    """Whole groups with their rows in turn, so that no two of a group are neighbours."""
    taken = iter(range(1, 1 << 30))
    prompts = [[next(taken) for _ in range(prompt // page)] for _ in sizes]
    pages = [
        shared + [next(taken) for _ in range(-(-answer // page))]
        for turn in range(max(sizes))
        for shared, size in zip(prompts, sizes, strict=True)
        if turn < size
    ]
    return Step(page, pages, [prompt + answer] * len(pages))


def test_a_prompt_is_read_once_for_each_team_of_its_group():
    step = groups_of([8, 3, 1, 10], prompt=320, answer=20)
    parts = schedule(step.table(), None, torch.tensor(step.lengths, device=DEVICE), 16, None, 8, 40).parts
    assert (parts[:, 4] - parts[:, 3]).sum() == 5 * 320 + 22 * 20


def test_each_layer_of_a_step_gets_its_own_result():
    step = groups_of([2], prompt=256, answer=70)
    attention = DecodeAttention(step.table(), torch.tensor(step.lengths, device=DEVICE))
    for layer in (Layer(0.2), Layer(0.2, window=100), Layer(0.2)):
        keys, values = filled_cache(step, layer.window, 1, [16, 16], torch.float32)
        query = torch.randn(2, 2, 16, device=DEVICE)
        assert_is_plain_attention(attention(query, keys, values, layer), step, query, keys, values, layer)


@pytest.mark.parametrize("dtype", DTYPES)
def test_many_parts_give_plain_attention_whichever_is_done_last(dtype, monkeypatch):
    """The interpreter has one multiprocessor, so in the other tests it merges at most two parts for a row."""
    step, layer = groups_of([8], prompt=640, answer=300), Layer(0.2)
    torch.manual_seed(0)
    keys, values = filled_cache(step, None, 1, [128, 128], dtype)
    query = torch.randn(8, 2, 128, device=DEVICE).to(dtype)

    def attended(teams_last):
        def reordered(*arguments):
            planned = schedule(*arguments[:-1], 40)
            assert planned.partials[:, 1].min() > 8
            return replace(planned, parts=planned.parts[planned.parts[:, 1].argsort(descending=not teams_last)])

        monkeypatch.setattr("forge.generation.decode_attention.schedule", reordered)
        attention = DecodeAttention(step.table(), torch.tensor(step.lengths, device=DEVICE))
        return attention(query, keys, values, layer, torch.empty(query.shape, device=DEVICE))

    actual = attended(teams_last=True)
    assert torch.equal(actual, attended(teams_last=False))
    assert_is_plain_attention(actual, step, query, keys, values, layer)


@pytest.mark.gpu
def test_a_cuda_graph_follows_its_table_and_repeats_bit_for_bit():
    different = [groups_of([8] * 40, 256, 300), groups_of([1, 5, 2], 4096, 1), groups_of([20] * 16, 1024, 70)]
    keys, values = torch.randn(8000, 16, 8, 256, dtype=torch.bfloat16, device=DEVICE).split(128, -1)
    table, lengths = (torch.zeros(size, dtype=torch.int32, device=DEVICE) for size in ((320, 300), 320))
    query, layer = torch.randn(320, 16, 128, dtype=torch.bfloat16, device=DEVICE), Layer(0.2)
    DecodeAttention(table, lengths)(query, keys, values, layer)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        attention = DecodeAttention(table, lengths)
        outputs = [attention(query, keys, values, layer) for _ in range(20)]
    for step in different:
        rows, own = len(step.pages), step.table()
        table[:rows, : own.shape[1]] = own
        lengths.zero_()[:rows] = torch.tensor(step.lengths)
        graph.replay()
        assert_is_plain_attention((first := outputs[0].clone())[:rows], step, query[:rows], keys, values, layer)
        for _ in range(50):
            graph.replay()
            assert all(torch.equal(output, first) for output in outputs)
