"""Tiny vision-language models with real processors, pictures for them, and their publishers' way to take both."""

import io
import json
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import PIL.Image
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from tests import families, published, tiny

_TEMPLATE = (
    "<s>{% for m in messages %} {{ m.role }} {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %} <end>"
    "{% endfor %}{% if add_generation_prompt %} assistant{% endif %}"
)
_TILES = ["<fake_token_around_image>", "<global-img>", *(f"<row_{r}_col_{c}>" for r in (1, 2) for c in (1, 2))]
_SMOL = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
_GEMMA = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<soft>"}
_QWEN = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
_QWEN |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
_SOUND = {"video_token": "<|video|>", "boa_token": "<boa>", "eoa_token": "<eoa>", "audio_token": "<sound>"}
_GEMMA4 = (_GEMMA | _SOUND, "<soft>", {"patch_size": 4, "max_soft_tokens": 70}, {})
_NO_VIDEO = SimpleNamespace(num_frames=0, fps=0)
# The tokens that config.json names, what the template writes, and the settings of image processor and processor.
SEEING = {
    "smolvlm": ({"image_token": "<image>"}, "<image>", _SMOL, {"image_seq_len": 4}),
    "qwen3_5": (
        _QWEN,
        "<|vision_start|><|image_pad|><|vision_end|>",
        {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 2048}},
        {},
    ),
    "gemma3": (_GEMMA, "<boi>", {"size": {"height": 16, "width": 16}}, {"image_seq_length": 4}),
    "gemma4": _GEMMA4,
    "gemma4_e": _GEMMA4,
}


def write(name, folder, **settings):
    if name == "idefics3":
        return _as_idefics3(folder)
    return _write(name, folder, **settings)


def _as_idefics3(folder):
    """SmolVLM-256M's own class, whose processor has no part for video, with heads that vLLM's kernels take."""
    _write("smolvlm", folder, hidden_size=128)
    for name in ("config.json", "preprocessor_config.json"):
        path = Path(folder, name)
        path.write_text(path.read_text().replace("SmolVLM", "Idefics3").replace("smolvlm", "idefics3"))
    return str(folder)


def _write(name, folder, **settings):
    tokens, written, of_images, own = SEEING[name]
    words = [*tiny.WORDS, *_TILES, "<end_of_utterance>"]
    if name == "gemma3":  # It puts blank lines around an image, and vLLM looks their tokens up.
        words += ["\n" * count for count in range(1, 5)]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_tokens(tiny.WORDS[4:])  # Qwen's class replaces the model with its own, which would drop every word.
    backend.add_special_tokens(words[len(tiny.WORDS) :])
    named = {"bos_token": "<s>", "eos_token": "<end>", "pad_token": "</s>"}
    named["chat_template"] = _TEMPLATE.replace("IMAGE", written)
    families.FAMILIES[name](folder, transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **named), **settings)
    published.remember_long(folder)
    backend.add_special_tokens([*tokens.values()])
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **named, **tokens).save_pretrained(folder)
    edit(folder, "preprocessor_config.json", of_images)
    edit(folder, "processor_config.json", own)
    if name.startswith("gemma4"):  # Its smallest image has 630 patches.
        config = json.loads(Path(folder, "config.json").read_text())
        sizes = {"position_embedding_size": 64, "default_output_length": 70}
        edit(folder, "config.json", {"vision_config": config["vision_config"] | sizes})
        redraw(folder, "position_embedding_table", (2, 64, 32))
    return str(folder)


def redraw(folder, ending, shape):
    tensors = published.load_file(path := Path(folder, "model.safetensors"))
    drawn = torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16() / 10
    published.save_file(
        {n: drawn if n.endswith(ending) else t.clone() for n, t in tensors.items()}, path, {"format": "pt"}
    )


def edit(folder, name, keys):
    path = Path(folder, name)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | keys))


def noise(seed, size=(32, 24)):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8))


def encoded(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def processor(folder, **of_images):
    """The publisher's classes. Their parts for video and sound cannot be made without torchvision."""
    stored = json.loads(Path(folder, "preprocessor_config.json").read_text())
    kind, name = getattr(transformers, stored["processor_class"]), stored["image_processor_type"].removesuffix("Fast")
    module = name.removesuffix("ImageProcessor").replace("VL", "_vl" if "Qwen" in name else "vl").lower()
    resizing = getattr(import_module(f"transformers.models.{module}.image_processing_pil_{module}"), f"{name}Pil")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    parts = {"tokenizer": tokenizer, "image_processor": resizing.from_pretrained(folder, **of_images)}
    parts |= json.loads(Path(folder, "processor_config.json").read_text()) | {"chat_template": tokenizer.chat_template}
    with (
        patch.object(kind, "check_argument_for_proper_class"),
        patch.object(sys.modules[kind.__module__], "num2words", str, create=True),
    ):
        return kind(**dict.fromkeys(kind.get_attributes(), _NO_VIDEO) | parts)


def said(*parts, role="user"):
    return {
        "role": role,
        "content": [
            {"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts
        ],
    }


def inputs(own, messages, prompt=True):
    return own.apply_chat_template(
        messages, add_generation_prompt=prompt, tokenize=True, return_dict=True, return_tensors="pt"
    )


def logprobs(model, own, ids, mask, pictures):
    """Of the ids where `mask` is true, from that sequence alone with the `pictures`. They have a gradient."""
    ids, given = torch.tensor([[*map(int, ids)]]), {}
    if pictures:
        given = dict(inputs(own, [said(*pictures)]))
        kinds = (ids == model.config.image_token_id).long()
        given |= {name: kinds for name in given if name.endswith("token_type_ids")}
        del given["input_ids"], given["attention_mask"]
    logits = model(ids, use_cache=False, **given).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0][torch.tensor([*map(bool, mask[1:])])]


def sample_logprobs(model, own, sample):
    return logprobs(model, own, sample.token_ids, sample.loss_mask, [one.image.open() for one in sample.images])
