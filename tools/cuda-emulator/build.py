#!/usr/bin/env python3
"""Builds the emulator into a folder, and prints that folder: put it first on PYTHONPATH.

export PYTHONPATH=$(python build.py FOLDER)
"""

import re
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

TORCH = "torch==2.14.1"
HEADERS = [
    "nvidia-cuda-runtime==13.0.96",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-cuda-cccl==13.0.*",
    "nvidia-nccl-cu13==2.30.7",
]
SOURCES = Path(__file__).resolve().parent
# Symbols without a version do not say which library has them.
BY_PREFIX = {
    "nccl": "libnccl.so.2",
    "cuFile": "libcufile.so.0",
    "cusparseLt": "libcusparseLt.so.0",
    "nvshmem": "libnvshmem_host.so.3",
}
WRITTEN = {"libcudart.so.13": "runtime.cpp", "libnccl.so.2": "nccl.cpp"}
# Enough for PyTorch to allocate cuBLAS's workspaces, and to profile without CUPTI.
DEFINED = {
    "cudnnGetVersion": "() { return 92400; }",
    "cublasCreate_v2": "(char** handle) { return *handle = new char, 0; }",
    **dict.fromkeys(
        ["cublasDestroy_v2", "cublasSetStream_v2", "cublasSetWorkspace_v2", "cublasSetMathMode"], "() { return 0; }"
    ),
    "cuptiGetResultString": '(int, const char** text) { return *text = "CUPTI is not emulated", 0; }',
}
NVML = [
    "nvmlDeviceGetNvLinkRemoteDeviceType",
    "nvmlDeviceGetNvLinkRemotePciInfo_v2",
    "nvmlSystemGetCudaDriverVersion_v2",
    "nvmlDeviceGetGpuFabricInfoV",
]


def run(*command: object) -> str:
    return subprocess.run([str(word) for word in command], check=True, stdout=subprocess.PIPE, text=True).stdout


def install(target: Path, *requirements: str) -> None:
    if not target.exists():
        partial = target.with_name(target.name + ".partial")
        run(
            sys.executable,
            "-m",
            "pip",
            "install",
            "--quiet",
            "--no-deps",
            "--upgrade",
            "--target",
            partial,
            *requirements,
        )
        partial.rename(target)


def wanted_symbols(torch_libraries: Path) -> dict[str, set[str]]:
    """Lists, for each of NVIDIA's libraries, what PyTorch's binaries import from it."""
    wanted: dict[str, set[str]] = defaultdict(
        set, {"libcurand.so.10": set(), "libcuda.so.1": set(), "libnvidia-ml.so.1": set(NVML)}
    )
    for library in torch_libraries.glob("*.so"):
        for name, version in re.findall(r" U (\w+)@?(\S*)", run("nm", "-D", "--undefined-only", library)):
            owner = next((owner for prefix, owner in BY_PREFIX.items() if name.startswith(prefix)), None)
            if owner or version.startswith(("libcu", "libnv")):
                wanted[owner or version].add(name)
    return wanted


def link(output: Path, symbols: set[str], flags: list[object]) -> None:
    """Builds one of NVIDIA's libraries. What its source does not define reports its name and fails."""
    name = output.name
    stubs, script = output.with_name(f"{name}.stubs.cpp"), output.with_name(f"{name}.map")
    stub = 'extern "C" __attribute__((weak)) int %s() '
    stub += '{ return fputs("cuda emulator: %s is not emulated\\n", stderr), 801; }\n'
    lines = [
        f'extern "C" long {symbol}{DEFINED[symbol]}\n' if symbol in DEFINED else stub % (symbol, symbol)
        for symbol in sorted(symbols)
    ]
    stubs.write_text("#include <cstdio>\n" + "".join(lines))
    script.write_text(f"{'NVSHMEM' if 'nvshmem' in name else name.replace('-', '_')} {{ global: *; }};")
    source = [SOURCES / WRITTEN[name]] if name in WRITTEN else []
    runtime = [] if name == "libcudart.so.13" else ["-Wl,--no-as-needed", output.with_name("libcudart.so.13")]
    run("g++", *flags, "-O2", *source, stubs, *runtime, f"-Wl,-soname,{name},--version-script,{script}", "-o", output)


def build(folder: Path) -> Path:
    site, headers = folder / "site", folder / "headers"
    install(site, TORCH)
    install(headers, *HEADERS)
    libraries, torch = site / "nvidia/cu13/lib", site / "torch"
    libraries.mkdir(parents=True, exist_ok=True)
    flags: list[object] = ["-std=c++20", "-shared", "-fPIC", "-Wl,-rpath,$ORIGIN"]
    flags += [f"-I{headers}/nvidia/{name}/include" for name in ("cu13", "nccl")]

    def is_stale(output: str, source: str) -> bool:
        inputs = [SOURCES / source, SOURCES / "counters.h", Path(__file__)]
        return not (libraries / output).exists() or (libraries / output).stat().st_mtime < max(
            path.stat().st_mtime for path in inputs
        )

    if any(is_stale(output, source) for output, source in WRITTEN.items()):
        for name, symbols in sorted(
            wanted_symbols(torch / "lib").items(), key=lambda item: (item[0] != "libcudart.so.13", item[0] in WRITTEN)
        ):
            link(libraries / name, symbols, flags)
    if is_stale("liboperators.so", "operators.cpp"):
        against = [
            f"-I{torch}/include",
            f"-L{torch}/lib",
            "-lc10",
            "-ltorch_cpu",
            "-ltorch_cuda",
            libraries / "libcudart.so.13",
        ]
        run("g++", *flags, "-O1", SOURCES / "operators.cpp", *against, "-o", libraries / "liboperators.so")

    (site / "cuda_emulator").mkdir(exist_ok=True)
    for module in (SOURCES / "python").glob("*.py"):
        shutil.copyfile(module, site / "cuda_emulator" / module.name)
    metadata = site / "cuda_emulator-1.dist-info"
    metadata.mkdir(exist_ok=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: cuda-emulator\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[torch.backends]\ncuda_emulator = cuda_emulator:load\n")
    return site


if __name__ == "__main__":
    print(build(Path(sys.argv[1]).resolve()))
