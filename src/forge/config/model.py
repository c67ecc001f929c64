"""The model of a run once its names are resolved: its files, and what follows from `trainer.lora`.

It needs no torch, so a plan can ask.
"""

import fcntl
import hashlib
import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from forge.config import snapshot
from forge.config.input_files import MERGED_FROM
from forge.config.paths import expanded
from forge.config.schema import Config, LoraConfig
from forge.config.weight_files import refuse_unsupported_quantization
from forge.errors import InputError

_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"]
LICENCE_FILES = ["[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*", "NOTICE*", "USE_POLICY*", "COPYING*"]
INCOMPLETE = "INCOMPLETE.txt"
"""The file that marks an export which lacks untrained tensors."""
_SIDE_FILES = ["*.py", *LICENCE_FILES]
_WEIGHT_FILES = ["*.safetensors", "pytorch_model*.bin"]
_ADAPTER_CONFIG, _ADAPTER_FILES = "adapter_config.json", ["adapter_model.safetensors", "adapter_model.bin"]
_TOKENIZER_FILES = ["tokenizer*", "vocab.*", "*.model", "*.tiktoken"]
_TEXT_CONFIGS = ("text_config", "llm_config", "language_config")
_OF_THE_WHOLE = ("architectures", "auto_map", "quantization_config", "id2label")
_BLOCKS, _BLOCK_BYTES = 64, 4096

# vLLM applies an adapter to every linear layer of these. In others it may pass one over without a word, as it does
# with latent attention's projections while decoding.
_VLLM_MODELS = ("llama", "mistral", "qwen2", "qwen3")
VLLM_RANKS = (8, 16, 32, 64, 128, 256)


@dataclass(frozen=True)
class ModelSpec:
    folder: str
    tokenizer_folder: str
    dtype: str = "float32"
    """What every role computes in."""
    max_tokens: int = 2048
    """The longest prompt and response together."""
    random_seed: int | None = None
    """Draw the weights from this seed instead of loading them."""
    synced_adapter: LoraConfig | None = field(default=None, hash=False)
    """The adapter, if a version holds nothing else. The policy then loads the starting weights itself."""
    shared_base: str | None = None
    """The name of the memory in which the trainer and the policy share the weights under that adapter, if they do."""
    fixed_rope: bool = True
    """LongRoPE's factors follow `max_tokens` and not each sequence's length, as they must under a KV cache."""
    vision: Literal["unused", "frozen", "trained"] = "unused"
    """The vision tower is trained if the data has images, frozen if only the user's code can bring some, and otherwise
    left out of every role."""
    trust_remote_code: bool = False
    """Whether the Python files of the model's and the tokenizer's folders may run."""
    image_processor_kwargs: dict[str, Any] = field(default_factory=dict, hash=False)

    @property
    def is_merged(self) -> bool:
        """Whether the model is a peft adapter that `find_model` has merged into its base."""
        return Path(snapshot.model_folder(self.folder), MERGED_FROM).is_file()

    @property
    def weights_folder(self) -> str:
        """Where to read the weights now. A merged adapter has bfloat16 ones of its own, as a cast would lose it."""
        folder = snapshot.model_folder(self.folder)
        return f"{folder}/bfloat16" if self.dtype == "bfloat16" and self.is_merged else folder


def find_model(name: str, with_weights: bool, trust_remote_code: bool = False) -> str:
    """The folder of a whole model, downloaded if `name` is on the Hugging Face hub.

    For a peft adapter it is the folder of the merged model, or without weights that of the base model.
    """
    if not is_adapter(name):
        return _find_whole("model", name, with_weights)
    settings = read_json(_fetch("model", name, _SMALL_FILES) / _ADAPTER_CONFIG)
    if settings.get("task_type") not in (None, "CAUSAL_LM"):
        raise InputError(f"model={name} is an adapter for {settings['task_type']}, not for a causal language model")
    if settings.get("num_virtual_tokens"):
        raise InputError(f"model={name} is a {settings.get('peft_type')} adapter, which cannot be merged into weights")
    if with_weights:
        adapter = _fetch("model", name, [*_ADAPTER_FILES, *_WEIGHT_FILES])
        if any(any(adapter.glob(files)) for files in ("model*.safetensors", "pytorch_model*.bin")):
            refuse_adapter(str(adapter))
        if not any((adapter / file).is_file() for file in _ADAPTER_FILES):
            raise InputError(f"model={name} has {_ADAPTER_CONFIG}, but no {_ADAPTER_FILES[0]}")
    key = "base_model_name_or_path"
    try:
        if settings.get(key) in (None, "", "init=random"):
            raise InputError(f"{key} names no model")
        base = _find_whole(key, settings[key], with_weights, settings.get("revision"))
    except InputError as error:
        raise InputError(f"model={name} is an adapter, and in its {_ADAPTER_CONFIG} {error}") from None
    return _merged(name, adapter, base, trust_remote_code) if with_weights else base


def is_adapter(name: str) -> bool:
    return (_fetch("model", name, _SMALL_FILES) / _ADAPTER_CONFIG).is_file()


def _find_whole(key: str, name: str, with_weights: bool, revision: str | None = None) -> str:
    folder = _fetch(key, name, _SMALL_FILES, revision)
    if not (folder / "config.json").is_file():
        raise InputError(f"{key}={name} has no config.json")
    _fetch_side_files(key, name, revision)
    if with_weights:
        refuse_unsupported_quantization(f"{key}={name}", read_model_config(str(folder)))
    if with_weights and not any(any(_fetch(key, name, [files], revision).glob(files)) for files in _WEIGHT_FILES):
        raise InputError(f"{key}={name} has no weights; set init=random to train from its config alone")
    return str(folder)


def _merged(name: str, adapter: Path, base: str, trust_remote_code: bool) -> str:
    """Merge once, into a folder of the Hugging Face cache that is named for what went in, and is whole or missing."""
    from huggingface_hub import constants

    try:
        digest = _merge_digest(adapter, base)
        folder = Path(constants.HF_ASSETS_CACHE, "forge", "merged", digest[:16]).resolve()
        if folder.is_dir():
            return str(folder)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if folder.is_dir():  # Another run has merged it meanwhile.
                return str(folder)
            print(f"Merging the adapter {name} with its base model, into {folder}", file=sys.stderr)
            shutil.rmtree(partial := folder.with_suffix(".partial"), ignore_errors=True)
            try:
                # The controller has no torch. The process keeps the lock, in case it outlives this one.
                command = [sys.executable, "-m", "forge.training.merging", str(adapter), base, str(partial), digest]
                command += ["--trust-remote-code"] * trust_remote_code
                ended = subprocess.run(command, capture_output=True, text=True, pass_fds=[lock.fileno()])
                if ended.returncode:
                    killed = "its process was killed, perhaps for lack of memory: it holds the model in float32"
                    cause = killed if ended.returncode < 0 else ended.stderr.strip().rpartition("\n")[2]
                    raise InputError(f"model={name} cannot be merged into {base}: {cause}")
                if _merge_digest(adapter, base) != digest:
                    raise InputError(f"model={name} changed while it was being merged; run the command again")
                return str(partial.rename(folder))
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise InputError(f"model={name} cannot be merged: {error}") from None


def _merge_digest(adapter: Path, base: str) -> str:
    """The digest of all that decides a merged model. The adapter and its base may move."""
    settings = read_json(adapter / _ADAPTER_CONFIG) | {"base_model_name_or_path": weights_checksum(base)}
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    files = [
        *(adapter / file for file in _ADAPTER_FILES),
        Path(base, "config.json"),
        Path(base, "generation_config.json"),
    ]
    for path in filter(Path.is_file, files):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def refuse_adapter(folder: str) -> None:
    """transformers would attach it, and no file says whether the weights beside it have it merged in already."""
    if Path(folder, _ADAPTER_CONFIG).is_file():
        raise InputError(
            f"{folder} holds both whole weights and adapter_config.json, and the adapter may or may not be merged into "
            "them. To train the whole weights as they are, use a folder without adapter_config.json; if they lack the "
            "adapter, merge it first"
        )


def find_tokenizer(name: str) -> str:
    """An adapter that has no tokenizer takes its base model's."""
    folder = _fetch("tokenizer", name, _SMALL_FILES)
    if any(any(folder.glob(files)) for files in _TOKENIZER_FILES):
        _fetch_side_files("tokenizer", name)
        return str(folder)
    if (folder / _ADAPTER_CONFIG).is_file() and not (folder / "config.json").is_file():
        return find_tokenizer(find_model(name, with_weights=False))
    raise InputError(f"{name} has no tokenizer; set tokenizer to a name or a folder that has one")


def runs_tokenizer_code(folder: str, trust_remote_code: bool) -> bool:
    """Whether the tokenizer is loaded with its own code. Without trust, only a tokenizer.json can stand in for that.

    transformers would convert a tiktoken file with another model's pattern, and so give other ids.
    """
    path = Path(folder, "tokenizer_config.json")
    classes = (read_json(path).get("auto_map") if path.is_file() else None) or ()
    has_code = "AutoTokenizer" in classes if isinstance(classes, dict) else bool(classes)
    if has_code and not trust_remote_code and not Path(folder, "tokenizer.json").is_file():
        raise untrusted_code(f"the tokenizer in {folder}")
    return has_code and trust_remote_code


@contextmanager
def importing_code(runs_code: bool) -> Iterator[None]:
    """transformers 5.27 copies remote code into its cache in place, where another process could import half of it."""
    from transformers import dynamic_module_utils

    with ExitStack() as stack:
        if runs_code:
            (cache := Path(dynamic_module_utils.HF_MODULES_CACHE)).mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context((cache / "forge.lock").open("w")), fcntl.LOCK_EX)
        yield


def untrusted_code(what: str) -> InputError:
    return InputError(f"{what} needs code of its own; if you trust its Python files, run with trust_remote_code=true")


def read_model_config(folder: str) -> dict[str, Any]:
    """The language model's part of `config.json`, without importing transformers."""
    config = read_json(Path(snapshot.model_folder(folder), "config.json"))
    text: dict[str, Any] = next((config[key] for key in _TEXT_CONFIGS if isinstance(config.get(key), dict)), {})
    # A section that lists every key has null for those that only the whole config sets, such as the stop ids.
    own = {key: value for key, value in text.items() if value is not None or key not in config}
    settings = config | own | {key: config[key] for key in _OF_THE_WHOLE if config.get(key)}
    ends = [part.get("eos_token_id") for part in (config, text)]
    if None not in ends and ends[0] != ends[1]:  # Gemma names the end of a turn only at the top.
        settings["eos_token_id"] = sorted({one for ids in ends for one in (ids if isinstance(ids, list) else [ids])})
    return settings


def has_vision_tower(folder: str) -> bool:
    return bool(read_model_config(folder).get("vision_config"))


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not JSON: {error}") from None


def weights_checksum(folder: str) -> str:
    """A checksum of blocks from all over the weights' files. It tells a model from one that was trained further."""
    digest, folder = hashlib.sha256(), snapshot.model_folder(folder)
    if (merged_from := Path(folder, MERGED_FROM)).is_file():  # A merge on another machine may differ in the last bits.
        return merged_from.read_text()
    for path in sorted(path for files in _WEIGHT_FILES for path in Path(folder).glob(files)):
        size = path.stat().st_size
        with path.open("rb") as file:
            for block in range(_BLOCKS):
                file.seek(block * size // _BLOCKS)
                digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()


def _fetch_side_files(key: str, name: str, revision: str | None = None) -> None:
    with suppress(InputError):  # Offline, the cache may lack the code and the licence, which most runs do without.
        _fetch(key, name, _SIDE_FILES, revision)


def _fetch(key: str, name: str, patterns: list[str], revision: str | None = None) -> Path:
    if (path := expanded(name)).is_dir():
        return path.resolve()
    if name.startswith(("/", ".", "~")) or name.count("/") > 1 or path.exists():
        raise InputError(f"{key}={name} is not a folder")

    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars, enable_progress_bars

    # Only weights take long enough for a progress bar, and only a terminal can show one.
    quiet = patterns in (_SMALL_FILES, _SIDE_FILES) or not sys.stderr.isatty()
    patterns = [*patterns, "*config.json"]  # The hub warns if no file matches, and most models have no side files.
    try:
        (disable_progress_bars if quiet else enable_progress_bars)()
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:  # The hub raises its own errors and those of its HTTP library.
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise InputError(f"{key}={name} is not a folder, and the Hugging Face hub did not give it: {cause}") from None


def lora_alpha(lora: LoraConfig) -> float:
    return lora.alpha or 2.0 * lora.rank


def adapter_obstacle(config: Config, engine_name: str, model_type: str, is_quantized: bool, shares_base: bool) -> str:
    """Why the engine cannot be sent the adapter alone, if it cannot. Forge itself loads a base that is shared."""
    lora, on_vllm = config.trainer.lora, engine_name == "vllm"
    vllm_loads = on_vllm and not shares_base
    obstacles = {
        "no engine takes the adapters of trainer.lora.experts": lora.experts,
        "vLLM cannot draw the weights of init=random": vllm_loads and config.init == "random",
        "vLLM would not dequantize the starting weights": vllm_loads and is_quantized,
        f"vLLM takes adapters only for {', '.join(_VLLM_MODELS)}": on_vllm and model_type not in _VLLM_MODELS,
        f"vLLM takes ranks up to {VLLM_RANKS[-1]}": on_vllm and lora.rank > VLLM_RANKS[-1],
    }
    return next(filter(obstacles.get, obstacles), "")


def sends_adapter(
    config: Config, engine_name: str, model_type: str, is_quantized: bool = False, shares_base: bool = False
) -> bool:
    """Whether a sync holds only the adapter, so that the policy loads the starting weights itself."""
    lora = config.trainer.lora
    if not lora.rank or lora.sync == "merged":
        return False
    reason = adapter_obstacle(config, engine_name, model_type, is_quantized, shares_base)
    if reason and lora.sync == "adapter":
        raise InputError(f"trainer.lora.sync=adapter, but {reason}; set it to merged")
    return not reason
