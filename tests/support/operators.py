"""DeepSpeed's operators that tests use. Run as a module, it compiles them, which takes minutes."""

import os
import sysconfig
from pathlib import Path


def keep_compiled_operators():
    """In the user's real cache, whatever a test makes of `XDG_CACHE_HOME`, and always with one ninja.

    Another release of ninja would not read this one's log, and would compile everything again.
    """
    os.environ["PATH"] = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    os.environ.setdefault("TORCH_EXTENSIONS_DIR", str(Path("~/.cache/torch_extensions").expanduser()))


def compile_operators():
    """A test that needs one meanwhile waits on PyTorch's lock."""
    from deepspeed.ops.op_builder import AsyncIOBuilder, CPUAdamBuilder

    CPUAdamBuilder().load()
    if Path("/usr/include/libaio.h").exists():
        AsyncIOBuilder().load()


if __name__ == "__main__":
    keep_compiled_operators()
    os.environ["DS_ACCELERATOR"] = "cpu"
    compile_operators()
