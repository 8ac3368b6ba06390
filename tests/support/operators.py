"""DeepSpeed's operators that tests use. Run as a module, it compiles them, which takes minutes."""

import os
import sysconfig
from pathlib import Path


def keep_compiled_operators():
    """In the user's real cache, whatever a test makes of `XDG_CACHE_HOME`."""
    os.environ.setdefault("TORCH_EXTENSIONS_DIR", str(Path("~/.cache/torch_extensions").expanduser()))


def compile_operators():
    """A test that needs one meanwhile waits on PyTorch's lock."""
    from deepspeed.ops.op_builder import AsyncIOBuilder, CPUAdamBuilder

    CPUAdamBuilder().load()
    if Path("/usr/include/libaio.h").exists():
        AsyncIOBuilder().load()


if __name__ == "__main__":
    keep_compiled_operators()
    os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")  # for ninja
    os.environ["DS_ACCELERATOR"] = "cpu"
    compile_operators()
