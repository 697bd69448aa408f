"""`nv.export_onnx`. A tape is prepared, lowered to a graph of ONNX's ops, and written by the `onnx` library."""
