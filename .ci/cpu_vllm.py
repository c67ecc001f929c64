"""Makes an environment in which vLLM runs on an x86 CPU, for tests: `python .ci/cpu_vllm.py FOLDER`.

It is layered over the environment that runs this script. PyPI has no CPU wheel of vLLM, so this takes the CUDA wheel
without its GPU dependencies, and compiles the CPU kernels of the same release. Those packages are kept in the user's
cache, where no file names a checkout, so a machine builds them once.
"""

import fcntl
import hashlib
import os
import re
import runpy
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
import venv
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

VLLM = "0.36.0"
TORCHVISION = "0.28.0"
PINS = [f"{name}=={version(name).partition('+')[0]}" for name in ("torch", "transformers")]
# The slowest first. oneDNN's are left out, as its source is not in the release: vLLM then multiplies with torch.
KERNELS = """cpu_attn sgl-kernels/fla torch_bindings cpu_fused_moe mamba_cpu sampling_kernels topk_topp_exact activation
    block_table cpu_isa dynamic_4bit_int_moe_cpu fp8_quant input_batch layernorm mla_decode pos_encoding
    spec_decode_utils utils"""
FLAGS = """-std=gnu++20 -O1 -w -fPIC -fopenmp -mavx2 -mf16c -DNDEBUG -DPy_LIMITED_API=3 -DVLLM_CPU_EXTENSION
    -DVLLM_NUMA_DISABLED -DVLLM_STANDALONE_CPU_MRV2"""
SETTINGS = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


def main(environment: Path) -> None:
    key = hashlib.sha256(repr((Path(__file__).read_text(), PINS, sysconfig.get_config_var("SOABI"))).encode())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "forge")
    packages = cache / f"vllm-{VLLM}-{key.hexdigest()[:12]}"
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "vllm.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not packages.exists():
            print(f"Building vLLM {VLLM} for the CPU in {packages}, which takes some minutes", flush=True)
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                build(Path(scratch)).rename(packages)
    venv.create(environment, clear=True, symlinks=True)
    lines = [f"import site; site.addsitedir({folder!r})" for folder in (str(packages), site.getsitepackages()[0])]
    lines += [f"import os; os.environ.setdefault({name!r}, {value!r})" for name, value in SETTINGS.items()]
    (packages_of(environment) / "vllm.pth").write_text("\n".join(lines))


def packages_of(environment: Path) -> Path:
    return next(environment.glob("lib/*/site-packages"))


def build(scratch: Path) -> Path:
    """Install and compile under `scratch`, and return the folder of the packages."""
    venv.create(scratch / "venv", with_pip=True, symlinks=True)
    packages = packages_of(scratch / "venv")

    def pip(*arguments: object) -> None:
        settings = os.environ | {"VLLM_TARGET_DEVICE": "empty", "VLLM_VERSION_OVERRIDE": VLLM, "PYTHONPATH": ""}
        subprocess.run([scratch / "venv/bin/pip", "--quiet", *map(str, arguments)], check=True, env=settings)

    # pip reads the source release's metadata, which takes these build tools.
    pip("install", "--no-compile", *PINS, "setuptools>=77,<81", "setuptools-scm", "setuptools-rust", "wheel")
    pip("download", "--no-deps", "--no-binary=vllm", "--no-build-isolation", f"--dest={scratch}", f"vllm=={VLLM}")
    shutil.unpack_archive(scratch / f"vllm-{VLLM}.tar.gz", scratch, filter="data")
    source = scratch / f"vllm-{VLLM}"
    pip("install", "--no-compile", *PINS, "--requirement", source / "requirements/common.txt", "numba")
    pip("install", "--no-compile", "--no-deps", f"vllm=={VLLM}", f"torchvision=={TORCHVISION}")
    for library in [*packages.glob("vllm/**/_*.abi3.so"), *packages.glob("torchvision/*.so")]:
        library.unlink()  # They need CUDA.
    # vLLM's multimodal models import torchvision, whose transforms need none of its operators.
    for path in packages.glob("torchvision/_*_registrations.py"):
        path.write_text("")
    # On x86 vLLM asks for triton-cpu, which PyPI lacks. The runner that it has for other CPUs needs no Triton.
    platform = packages / "vllm/platforms/cpu.py"
    substitute(platform, r"cls.get_cpu_architecture\(\) == CpuArchEnum.X86 and not HAS_TRITON", "False")
    substitute(platform, r"(?<=return not HAS_TRITON) and cls.get_cpu_architecture\(\) != CpuArchEnum.X86", "")
    compile_kernels(source / "csrc", packages)
    return packages


def compile_kernels(sources: Path, packages: Path) -> None:
    torch = packages / "torch"
    folders = [sources, torch / "include", torch / "include/torch/csrc/api/include", sysconfig.get_path("include")]
    compiler = ["g++", *FLAGS.split(), *(f"-I{folder}" for folder in folders)]
    substitute(sources / "cpu/torch_bindings.cpp", r"(?<=// Quantization\n)#if (.*\\\n)*.*", "#if 0")
    # Attention is compiled once for each head size and type of cache.
    dispatch = sources / "cpu/generate_cpu_attn_dispatch.py"
    for name, kept in {"HEAD_DIMS_32": [32, 64, 128], "HEAD_DIMS_16": [], "ISA_FOR_FP8": []}.items():
        substitute(dispatch, rf"(?m)^{name} = .*", f"{name} = {kept}")
    runpy.run_path(str(dispatch), run_name="__main__")
    # Most of a small file's time would go on torch's headers.
    header = sources / "torch_headers.h"
    header.write_text("#include <torch/all.h>\n#include <ATen/ATen.h>\n")
    subprocess.run([*compiler, "-x", "c++-header", header], check=True)

    def compile_one(name: str) -> Path:
        path = sources / "cpu" / name
        subprocess.run([*compiler, "-include", header, "-c", f"{path}.cpp", "-o", f"{path}.o"], check=True)
        return path.with_suffix(".o")

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = list(pool.map(compile_one, KERNELS.split()))
    library = packages / "vllm/_C_AVX2.abi3.so"
    linked = [f"-L{torch / 'lib'}", "-ltorch", "-ltorch_cpu", "-lc10"]
    subprocess.run(["g++", "-shared", "-s", "-fopenmp", *objects, *linked, "-o", library], check=True)
    for name in ("_C", "_C_AVX512"):  # What vLLM imports on CPUs with AVX-512.
        library.with_name(f"{name}.abi3.so").symlink_to(library.name)


def substitute(path: Path, pattern: str, replacement: str) -> None:
    text, count = re.subn(pattern, replacement, path.read_text())
    if count != 1:
        raise SystemExit(f"{path.name} of vLLM {VLLM} has {pattern} {count} times, not once; update {__file__}")
    path.write_text(text)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
