"""Translates a predictor to standard ONNX operators, for `export_model` and for skl2onnx."""
