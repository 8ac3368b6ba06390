import os

# Some of these processes import ONNX Runtime before the package, or without it. TRL reports each run to the Hub.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("USE_HUB_KERNELS", "0")  # on a GPU `from_pretrained` would fetch some
