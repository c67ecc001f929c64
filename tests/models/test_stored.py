"""FP8 and MXFP4 checkpoints load as the same model in full precision does, and other schemes are refused."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config

from apps.grpo.main import ALGORITHM
from forge.errors import InputError
from forge.models import stored
from forge.models.loading import load_model, weights_of
from forge.run.preflight import preflight
from forge.training.parallel import gathered, load_sharded
from tests import tiny
from tests.families import FAMILIES, word_tokenizer
from tests.ranks import on_ranks

NAME = "model.layers.0.mlp.down_proj.weight"  # 64 by 96.
FP8 = torch.float8_e4m3fn


def loaded(folder, dtype=torch.float32):
    return weights_of(load_model(tiny.spec(str(folder)), dtype))


def assert_equal(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), atol=0, rtol=0)


def rewrite(folder, tensors, **settings):
    """Scales go into another shard than their weights."""
    files = {name: f"model-{int('scale' in name)}.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: t.clone() for name, t in tensors.items() if files[name] == file}, Path(folder, file))
    Path(folder, "model.safetensors").unlink()
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    config = Path(folder, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    return str(folder)


def with_tensors(source, tmp_path, changed, declared=None):
    folder = shutil.copytree(source, tmp_path / "model")
    settings = {"quantization_config": declared} if declared else {}
    return rewrite(folder, load_file(folder / "model.safetensors") | changed, **settings)


def by_transformers(folder, config):
    """transformers 5.17 leaves some weights in bfloat16."""
    return weights_of(
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, quantization_config=config).float()
    )


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3", "deepseek_v4", "llama_modelopt_fp8"])
def test_a_published_checkpoint_equals_its_full_precision_twin(tmp_path, family):
    folder, twin = (FAMILIES[family](tmp_path / str(q), word_tokenizer(), quantized=q) for q in (True, False))
    assert preflight(tiny.config(f"model={folder}"), ALGORITHM).model.folder == folder
    for dtype in (torch.float32, torch.bfloat16):
        assert_equal(loaded(folder, dtype), loaded(twin, dtype))
    under_stored_names = {name: one[...] for name, one in stored.stored_tensors(folder, torch.bfloat16).items()}
    assert_equal(under_stored_names, load_file(f"{twin}/model.safetensors"))
    assert "quantization_config" not in load_model(tiny.spec(folder), torch.float32).config.to_dict()
    if family != "llama_modelopt_fp8":
        theirs = by_transformers(
            folder, (Mxfp4Config if family == "gpt_oss" else FineGrainedFP8Config)(dequantize=True)
        )
        assert_equal(loaded(folder), theirs)


def test_deepseek_v4s_packed_experts_and_exponent_scales_are_read_as_transformers_reads_them(tmp_path):
    tensors = load_file(
        f"{FAMILIES['deepseek_v4'](tmp_path, word_tokenizer(), moe_intermediate_size=64)}/model.safetensors"
    )
    for name in [name for name in tensors if name.endswith(".scale") and f"{name[:-5]}weight" in tensors]:
        if ".experts." in name:
            rows, columns = tensors[f"{name[:-5]}weight"].shape
            tensors[f"{name[:-5]}weight"] = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8)
            tensors[name] = torch.randint(-8, -3, (rows, columns // 32)).float().exp2()
        tensors[name] = tensors[name].to(torch.float8_e8m0fnu)
    folder = rewrite(tmp_path, tensors, expert_dtype="fp4")
    assert_equal(loaded(folder), by_transformers(folder, FineGrainedFP8Config(dequantize=True)))


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8} | weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("ending", "shape", "block", "declared"),
    [
        ("_scale_inv", (2, 2), (48, 80), {"quant_method": "fp8", "weight_block_size": [48, 80]}),
        ("_scale", (2, 3), (40, 40), compressed(strategy="block", block_structure=[40, 40])),
        ("_scale", (64, 1), (1, 96), compressed(strategy="channel")),
        ("_scale", (1,), (64, 96), compressed(strategy="tensor")),
        ("_scale", (64,), (1, 96), {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}),
        ("_scale", (), (64, 96), None),
    ],
)
def test_each_value_gets_the_scale_of_its_block(model_folder, tmp_path, ending, shape, block, declared):
    codes, scales = torch.randn(64, 96).to(FP8), torch.rand(shape)
    beside = {f"model.layers.0.{name}": torch.ones(()) for name in ("mlp.down_proj.input_scale", "self_attn.k_scale")}
    folder = with_tensors(model_folder(), tmp_path, {NAME: codes, NAME + ending: scales} | beside, declared)
    grid = scales.reshape(-(-64 // block[0]), -1).tolist()
    factors = torch.tensor([[grid[row // block[0]][column // block[1]] for column in range(96)] for row in range(64)])
    assert torch.equal(loaded(folder)[NAME], codes.float() * factors)


@pytest.mark.parametrize(
    ("tensors", "declared", "message"),
    [
        ({}, {"quant_method": "gptq"}, "quantized with gptq"),
        ({}, {"quant_method": "awq"}, "quantized with awq"),
        ({}, {"load_in_8bit": True}, "quantized with an unnamed method"),
        ({}, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, "quantized with NVFP4"),
        ({}, compressed(type="int", num_bits=4), "quantized with compressed-tensors int4"),
        ({"": (torch.uint8, 64, 48), "_scale": (FP8, 64, 6), "_scale_2": (torch.float32,)}, None, "as U8, so"),
        ({"": (torch.int8, 64, 96), "_scale": (torch.float32, 64, 6)}, None, "as I8, so"),
        ({"": (FP8, 64, 96)}, {"quant_method": "fp8"}, "as F8_E4M3, so"),
        ({"": (FP8, 64, 96), "_scale_inv": (torch.float32, 5, 7)}, None, r"shape \[5, 7\], which does not fit"),
    ],
)
def test_what_cannot_be_dequantized_is_refused_before_a_run_starts(model_folder, tmp_path, tensors, declared, message):
    changed = {NAME + ending: torch.ones(shape).to(dtype) for ending, (dtype, *shape) in tensors.items()}
    folder = with_tensors(model_folder(), tmp_path, changed, declared)
    with pytest.raises(InputError, match=message):
        preflight(tiny.config(f"model={folder}"), ALGORITHM)


def split_in_two(world, folders):
    """Each model's weights, and how many values this rank dequantized for it."""
    counts, values = [], stored.Dequantized._values
    stored.Dequantized._values = lambda *arguments: (own := values(*arguments), counts.append(own.numel()))[0]
    config, results = tiny.config("actors.trainer.procs=2", "trainer.parallelism.ep=2").trainer, []
    for folder in folders:
        model = load_sharded(tiny.spec(folder), config, world, trained=False).model
        results.append((dict(gathered(model, world, weights_of(model))), sum(counts)))
        counts.clear()
    return results


def test_with_expert_parallelism_a_rank_dequantizes_only_its_own_experts(tmp_path):
    folders = [FAMILIES[family](tmp_path / family, word_tokenizer()) for family in ("gpt_oss", "deepseek_v3")]
    for folder, (weights, count), (_, others) in zip(folders, *on_ranks(2, split_in_two, folders), strict=True):
        assert_equal(weights, loaded(folder))
        sizes = {
            name: torch.Size(one.shape).numel()
            for name, one in stored.stored_tensors(folder).items()
            if isinstance(one, stored.Dequantized) and not name.startswith("model.layers.3.")  # That is for MTP.
        }
        assert count == others == sum(size // 2 if ".experts." in name else size for name, size in sizes.items())
