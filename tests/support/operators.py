"""DeepSpeed's file operator, which tests of offload to disk need. Run as a module, it compiles that."""

import os
import shutil
import sysconfig
from pathlib import Path

import torch

_FOLDER = Path(f"~/.cache/torch_extensions/memopt-{torch.__version__}").expanduser()
# Each of its files would spend half a minute on PyTorch's headers. This compiles those once, and optimizes nothing.
_COMPILER = """#!/bin/bash
here=$(dirname "$0") flags=("$@") alike="-O0 -g0 -march=native -fopenmp"
if [[ " $* " == *" -c "* ]]; then
    common=$(sed -E 's/-MMD -MF \\S+|-c \\S+|-o \\S+|-DTORCH_EXTENSION_NAME\\S+|-D__\\S+//g' <<< "$*")
    echo '#include <torch/extension.h>' | flock "$here" sh -c \\
        "[ -e $here/torch.h.gch ] || {{ cat > $here/torch.h && {compiler} $common $alike $here/torch.h; }}"
    flags+=($alike -include "$here/torch.h")
fi
exec {compiler} "${{flags[@]}}"
"""


def keep_compiled_operators():
    """In the user's real cache, whatever a test makes of `XDG_CACHE_HOME`, and always with one ninja.

    Another release of ninja would not read this one's log, and would compile everything again.
    """
    os.environ["PATH"] = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    os.environ.setdefault("TORCH_EXTENSIONS_DIR", str(_FOLDER))


def compile_operators():
    from deepspeed.ops.op_builder import AsyncIOBuilder

    if Path("/usr/include/libaio.h").exists() and (compiler := shutil.which("c++")):
        (shim := _FOLDER / "compiler/c++").parent.mkdir(parents=True, exist_ok=True)
        shim.write_text(_COMPILER.format(compiler=compiler))
        shim.chmod(0o755)
        os.environ["PATH"] = f"{shim.parent}{os.pathsep}{os.environ['PATH']}"
        AsyncIOBuilder().load(verbose=False)


if __name__ == "__main__":
    keep_compiled_operators()
    compile_operators()
