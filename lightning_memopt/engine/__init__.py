"""Capture a block, split its graphs into regions, lower them to ONNX and run them."""
