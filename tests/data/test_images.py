"""Images as people store them, from a data file to token ids."""

import base64
import csv
import io
import json
import struct
import zlib
from argparse import Namespace

import numpy as np
import PIL.Image
import PIL.ImageOps
import pyarrow
import pyarrow.parquet
import pytest

from forge.cli.data import show
from forge.config.in_memory import InMemoryFiles
from forge.config.schema import DatasetConfig
from forge.data.examples import prepare_file
from forge.data.rows import read_rows
from forge.data.sources import task_records
from forge.data.transcript import Transcript
from forge.environments.handlers import _Signature
from forge.errors import InputError
from forge.generation.engine import chat_format_of
from forge.images import Image, data_url, images_of
from forge.rewards.builtin import count_reward
from forge.rewards.functions import Problem, Response, RewardFunction, RewardSpec
from forge.rl.datasets import Conversations, Preferences, Prompts
from forge.rl.types import Episode, Group, Sample, Slot
from forge.run.algorithm import find_algorithm
from forge.run.checkpoint_groups import dump_group, load_group
from forge.run.checkpoints import _read_groups
from forge.run.vision import settle_vision
from forge.training.checkpoint_format import GROUPS
from forge.workers import in_process
from tests import pictures, tiny
from tests.pictures import encoded, noise, said

PNG, OTHER = encoded(noise(0)), encoded(noise(1))
URL = data_url(PNG)
TEXT = {"type": "text", "text": "w7"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return pictures.write("smolvlm", tmp_path_factory.mktemp("smolvlm"))


def stored(folder, *rows):
    (folder / "a.png").write_bytes(PNG)
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(folder / "data.jsonl")


def asked(*parts, **columns):
    return {"prompt": [{"role": "user", "content": [*parts]}], **columns}


def loaded(model, path, *overrides, kind=Prompts, app="grpo", **options):
    if app == "grpo":
        config = tiny.config(f"dataset.path={path}", "dataset.shuffle=false", *overrides)
    else:
        config = offline(app, model, path, *overrides)
    (data := kind(config, tiny.spec(model, **{"vision": "trained"} | options))).load()
    return data


def offline(app, model, path, *overrides):
    schema = find_algorithm(app)[0].schema
    given = (f"model={model}", f"dataset.path={path}", "dataset.shuffle=false", *overrides)
    return tiny.build(schema, [tiny.parse_override(text, schema) for text in given])


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "w7", "image": "a.png"},
        {"prompt": "w7", "Images": ["a.png"]},
        {"prompt": "w7", "images": "['a.png']"},
        {"prompt": "w7", "image": URL},
        {"prompt": "w7", "image": base64.b64encode(PNG).decode(), "image_url": "https://example.com/a.png"},
        {"prompt": "w7", "image": {"bytes": None, "path": "a.png"}},
        {"prompt": [{"role": "user", "content": "<image>w7"}], "images": [{"image": "a.png"}]},
        {"conversations": [{"from": "human", "value": "<image>w7"}], "image": "a.png"},
        {"prompt": [{"role": "user", "content": "w7", "images": ["a.png"]}]},
        asked({"type": "image", "text": None}, TEXT, images=["a.png"]),
        asked({"type": "image", "image": "a.png"}, TEXT),
        asked({"type": "image", "path": "a.png"}, TEXT, image="a.png"),
        asked({"type": "image_url", "image_url": {"url": URL, "detail": "auto"}}, TEXT),
        asked({"type": "input_image", "image_url": URL}, TEXT),
    ],
)
def test_each_way_to_store_an_image_gives_the_same_prompt(tmp_path, row):
    (read,) = read_rows(DatasetConfig(stored(tmp_path, row)))
    assert read.prompt == [{"role": "user", "content": "<image>w7", "images": [Image.of(PNG)]}]
    assert read.columns["images"][0].open().tobytes() == noise(0).tobytes()


@pytest.mark.parametrize("name", ["été/a b.png", "e\u0301te\u0301/a b.png", "été\\a b.png", "file://FOLDER/a%20b.png"])
def test_a_path_may_be_spelled_as_another_system_does(tmp_path, name):
    (folder := tmp_path / "été").mkdir()
    (folder / "a b.png").write_bytes(OTHER)
    row = {"prompt": "w7", "image": name.replace("file://FOLDER", folder.as_uri())}
    (read,) = read_rows(DatasetConfig(stored(tmp_path, row)))
    assert read.columns["images"][0].path == str(folder / "a b.png")


@pytest.mark.parametrize("images", [["a.png", "b.png"], [{"bytes": data, "path": None} for data in (PNG, OTHER)]])
def test_a_table_may_list_images_in_numpys_notation(tmp_path, images):
    (tmp_path / "a.png").write_bytes(PNG)
    (tmp_path / "b.png").write_bytes(OTHER)
    with (tmp_path / "data.csv").open("w") as file:
        csv.writer(file).writerows([("prompt", "images"), ("w7", np.array(images)), ("w8", np.array([]))])
    found = [row.columns["images"] for row in read_rows(DatasetConfig(str(tmp_path / "data.csv")))]
    assert found == [[Image.of(PNG), Image.of(OTHER)], []]


def test_a_mark_that_is_spelled_beside_a_part_with_an_image_is_text(tmp_path):
    row = asked({"type": "text", "text": "<svg><image></svg>"}, {"type": "image_url", "image_url": {"url": URL}})
    (read,) = read_rows(DatasetConfig(stored(tmp_path, row)))
    assert read.prompt == [{"role": "user", "content": "<svg><image ></svg><image>", "images": [Image.of(PNG)]}]


def test_the_users_code_gets_an_empty_list_from_a_row_without_images(tmp_path):
    (code := tmp_path / "code.py").write_text(
        "def plain(response, images): return images\ndef trl(completions, images): return images\n"
    )
    plain, trl = (RewardFunction(RewardSpec(f"{code}:{name}", name)) for name in ("plain", "trl"))
    rows = [{"prompt": "w7", **own} for own in ({}, {"image": None}, {"images": None}, {"images": ""})]
    for row in read_rows(DatasetConfig(stored(tmp_path, *rows))):
        call = Problem(row.prompt, None, row.columns), [Response("")]
        assert (plain(*call), trl(*call)) == ([], [[]])
        assert _Signature(lambda images: None, "").arguments(row.columns) == {"images": []}


def test_images_that_the_model_would_not_see_get_a_warning(model, tmp_path, caplog):
    rows = [{"prompt": "w7"}, {"prompt": "w7", "image_path": "a.png", "page": "https://example.com"}]
    settle_vision(tiny.config(f"dataset.path={stored(tmp_path, *rows)}"), Prompts, tiny.spec(model))
    rows = [{"prompt": "<image>w7", "image": cell} for cell in ("a.png", None, "")]
    assert len([*read_rows(DatasetConfig(stored(tmp_path, *rows)))]) == 3
    column, mark = caplog.messages
    assert "its column image_path" in column and "data.jsonl:2: the prompt has <image>" in mark


def test_data_show_finds_a_damaged_image(tmp_path):
    (tmp_path / "b.png").write_bytes(PNG[:-900])
    with pytest.raises(InputError, match=r"data\.jsonl:1: .*b\.png is damaged"):
        show(Namespace(file=stored(tmp_path, {"prompt": "w7", "image": "b.png"}), overrides=[]))


def test_parquet_and_rows_in_memory_hold_images_too(tmp_path, monkeypatch):
    rows = [{"prompt": "w7", "image": {"bytes": data, "path": "gone.png"}} for data in (PNG, OTHER)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "data.parquet")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "b.png").write_bytes(OTHER)
    given = [{"prompt": [said(noise(0), "w7")]}, {"prompt": "w7", "image": "b.png"}]
    in_memory = InMemoryFiles(tmp_path / "run").store({"dataset": {"path": given}})["dataset.path"]
    for path in ("data.parquet", in_memory):
        found = [row.columns["images"][0].open().tobytes() for row in read_rows(DatasetConfig(path))]
        assert found == [noise(0).tobytes(), noise(1).tobytes()]


def test_a_column_that_only_has_the_name_is_left_to_the_users_code(tmp_path):
    (row,) = read_rows(DatasetConfig(stored(tmp_path, {"prompt": "w7", "image": "python:3.11"})))
    assert (row.prompt, row.columns["image"]) == ("w7", "python:3.11")


@pytest.mark.parametrize(
    ("picture", "colour"),
    [
        (PIL.Image.new("L", (4, 4), 100), (100, 100, 100)),
        (PIL.Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)), (100, 100, 100)),
        (PIL.Image.new("RGBA", (4, 4), (0, 0, 0, 0)), (255, 255, 255)),
        (PIL.Image.new("P", (4, 4), "red"), (255, 0, 0)),
    ],
)
def test_any_picture_is_shown_in_rgb_as_it_looks(picture, colour):
    assert Image.of(encoded(picture)).open().getpixel((0, 0)) == colour


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_upright(kind, orientation):
    (exif := PIL.Image.Exif())[0x0112] = orientation
    image = Image.of(data := encoded(noise(0, (64, 32)), kind, exif=exif))
    assert image.open().size == image.checked_size() == ((32, 64) if orientation > 4 else (64, 32))
    assert image.open().tobytes() == PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data))).tobytes()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_odd_exif_data_does_not_spoil_a_photo(kind):
    turned, resolution_as_text = struct.pack("<HHII", 0x0112, 3, 1, 6), struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    odd = b"II*\0" + struct.pack("<IH", 8, 2) + turned + resolution_as_text + bytes(4)
    for exif, size in ((odd, (32, 64)), (b"no EXIF data", (64, 32))):
        image = Image.of(encoded(noise(0, (64, 32)), kind, exif=b"Exif\0\0" + exif))
        assert image.open().size == image.checked_size() == size and image.thumbnail()


def claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize(
    ("row", "contents", "cause"),
    [
        ({"prompt": "w7", "image": "gone.png"}, b"", "gone.png' is missing"),
        ({"prompt": "w7", "image": "./0001"}, b"", "0001' is missing"),
        ({"prompt": "w7", "image": "b.png"}, b"<html>", "b.png is damaged, or in none of the formats"),
        ({"prompt": "w7", "image": "b.png"}, PNG[:-900], "b.png is damaged"),
        ({"prompt": "w7", "image": "b.png"}, claiming(9000, 9000), "limit of 64,000,000 pixels"),
        ({"prompt": "w7", "image": "b.png"}, claiming(90000, 90000), "limit of 64,000,000 pixels"),
        ({"prompt": "w7", "image": "https://example.com/a.png"}, b"", "Forge fetches none"),
        ({"prompt": "<image><image>w7", "image": "a.png"}, b"", "has 1 images, and the prompt has places for 2"),
        (asked({"type": "image"}, TEXT), b"", "no image to fill it"),
        (asked({"type": "image", "image": "a.png", "max_pixels": 9}), b"", "the field max_pixels"),
        ({"prompt": "w7", "video": "a.mp4"}, b"", "video or sound"),
    ],
    ids=range(11),
)
def test_an_image_that_cannot_be_used_is_refused_at_load_with_its_row(model, tmp_path, row, contents, cause):
    (tmp_path / "b.png").write_bytes(contents)
    with pytest.raises(InputError, match=rf"data\.jsonl:2: .*{cause}"):
        loaded(model, stored(tmp_path, {"prompt": "w7"}, row))


def test_a_model_of_text_or_a_template_without_images_is_refused(model, tmp_path):
    path = stored(tmp_path, {"prompt": "w7", "image": "a.png"})
    tiny.save_model("llama", tmp_path / "llama")
    with pytest.raises(InputError, match=r"data\.jsonl:1: the model in .* takes only text"):
        loaded(str(tmp_path / "llama"), path, vision="unused")
    (tmp_path / "plain.jinja").write_text(tiny.TEMPLATE)
    with pytest.raises(InputError, match=r"data\.jsonl:1: .* writes 0 of their 1 images"):
        loaded(model, path, f"chat_template={tmp_path / 'plain.jinja'}")


def test_a_prompts_length_counts_its_image_as_the_settings_make_it(model, tmp_path):
    path = stored(tmp_path, {"prompt": "w7", "image": "a.png"})
    with pytest.raises(InputError, match="has 36 tokens"):
        loaded(model, path, "max_req_tokens=20")
    whole = loaded(model, path, "max_req_tokens=20", image_processor_kwargs={"do_image_splitting": False})
    assert [one.runs for one in images_of(whole.prompt(Slot(1, 0)).token_ids)] == [((4, 8),)]
    with pytest.raises(InputError, match="did you mean do_image_splitting"):
        loaded(model, path, image_processor_kwargs={"do_image_spliting": False})


def test_sft_and_dpo_have_the_processors_ids_and_prepared_data_holds_its_images(model, tmp_path):
    chat = [said("w7 ", "IMAGE"), said("w8", role="assistant"), said("IMAGE", " w9"), said("w10", role="assistant")]
    marked = json.loads(json.dumps(chat).replace('"type": "text", "text": "IMAGE"', '"type": "image"'))
    path = stored(tmp_path, {"messages": marked, "images": ["a.png", data_url(OTHER)]})
    chat[0], chat[2] = said("w7 ", noise(0)), said(noise(1), " w9")
    wanted = pictures.inputs(pictures.processor(model), chat, prompt=False)["input_ids"][0].tolist()
    (raw,) = loaded(model, path, kind=Conversations, app="sft").batch(1).groups[0].samples
    assert raw.token_ids.tolist() == wanted and raw.target_ids.tolist() == [8, tiny.END, 10, tiny.END]
    assert [one.image for one in raw.images] == [Image.of(PNG), Image.of(OTHER)]

    prepare_file(offline("sft", model, path), prepared := str(tmp_path / "data.arrow"), None)
    pair = {"prompt": "w7", "image": "a.png", "chosen": "w8", "rejected": "w9"}
    pairs = loaded(model, stored(tmp_path, pair), kind=Preferences, app="dpo").batch(1).groups[0].samples
    assert [(one.images[0].image, one.target_ids[0]) for one in pairs] == [(Image.of(PNG), 8), (Image.of(PNG), 9)]
    (tmp_path / "a.png").write_bytes(OTHER)
    with pytest.raises(InputError, match=r"a\.png has changed"):
        raw.images[0].image.open()
    (again,) = loaded(model, prepared, kind=Conversations, app="sft").batch(1).groups[0].samples
    assert again == raw and again.images[0].image.read() == PNG
    with pytest.raises(InputError, match="another image processor"):
        loaded(model, prepared, kind=Conversations, app="sft", image_processor_kwargs={"do_image_splitting": False})


def test_an_agents_later_image_continues_its_ids_and_its_text_names_no_file(model, tmp_path):
    transcript = Transcript(chat_format_of(tiny.config(), tiny.spec(model, vision="frozen")))
    first = [said(noise(0), "w7")]
    turn = transcript.read(context := transcript.prompt(first, None), [20, tiny.END])
    later = [*first, turn.message, said("w8 <image>"), said(noise(1))]
    ids = transcript.prompt(later, None).ids
    assert ids[: len(context.ids) + 2] == (*context.ids, 20, tiny.END)
    one, other = images_of(ids)
    assert (one,) == images_of(context.ids) and other.image.open().tobytes() == noise(1).tobytes()
    assert ids.count(ids[one.start]) == 2 * len(one.places) + 1
    assert ids[other.start - 5 : other.start - 2] == (
        ids[one.start],
        3,
        5,
    )
    stored(tmp_path)
    for url in (str(tmp_path / "a.png"), f"file://{tmp_path}/a.png"):
        with pytest.raises(InputError, match="only a data file on this machine may name"):
            transcript.prompt(asked({"type": "image_url", "image_url": {"url": url}})["prompt"], None)


def test_the_tower_follows_the_data_and_the_code_and_a_resume_notices_a_changed_file(model, tmp_path, monkeypatch):
    monkeypatch.setattr(in_process, "is_on", True)
    (tmp_path / "text.jsonl").write_text('{"prompt": "w7"}\n')
    seen, text = stored(tmp_path, {"prompt": "w7"}, {"prompt": "w7", "image": "a.png"}), tmp_path / "text.jsonl"

    def settled(path, *overrides, folder=model):
        spec, digests = settle_vision(tiny.config(f"dataset.path={path}", *overrides), Prompts, tiny.spec(folder))
        return spec.vision, digests

    assert settled(text) == ("unused", None)
    assert settled(text, f"eval.path={seen}") == settled(text, "agent=a.py:solve") == ("frozen", None)
    vision, digests = settled(seen)
    assert vision == "trained" and settled(seen, "trainer.lora.rank=2") == ("frozen", digests)
    (tmp_path / "a.png").write_bytes(OTHER)
    assert settled(seen)[1] != digests

    broken = pictures.write("smolvlm", tmp_path / "broken")
    (tmp_path / "broken" / "preprocessor_config.json").write_text("{")
    assert settled(text, "agent=a.py:solve", folder=broken) == ("unused", None)
    assert loaded(broken, text, vision="unused").prompt(Slot(1, 0)).token_ids
    with pytest.raises(InputError, match="cannot be loaded"):
        settled(seen, folder=broken)


def test_a_checkpoints_group_keeps_its_images(model, tmp_path):
    prompt = loaded(model, stored(tmp_path, {"prompt": "w7", "image": URL})).prompt(Slot(1, 0))
    group = Group(prompt, tuple(Episode((Sample.of(prompt.token_ids, [n]),)) for n in range(8)))
    again = load_group(dump_group(group))
    assert again == group and again.samples[7].images[0].image.read() == PNG


def test_a_resume_samples_a_group_again_if_its_image_has_moved(model, tmp_path):
    data = loaded(model, stored(tmp_path, {"prompt": "w7", "image": "a.png"}, {"prompt": "w8"}))
    groups = [
        Group(one, (Episode((Sample.of(one.token_ids, [9]),)),)) for one in (data.prompt(Slot(1, n)) for n in (0, 1))
    ]
    (tmp_path / GROUPS).write_text("".join(dump_group(one) + "\n" for one in groups))
    assert _read_groups(tmp_path) == groups
    (tmp_path / "a.png").rename(tmp_path / "b.png")
    assert _read_groups(tmp_path) == groups[1:]


def test_no_picture_of_circles_is_in_both_splits_and_any_way_to_say_the_count_scores():
    train, test = ({row["image"] for row in task_records("task:circles", split)} for split in ("train", "test"))
    assert (len(train), len(test), train & test) == (2048, 256, set())
    texts = (" 3.", "There are three red circles, of 7", "13", "Four, not 3", "")
    assert [count_reward("", text, 3) for text in texts] == [1, 1, 0, 0, 0]
