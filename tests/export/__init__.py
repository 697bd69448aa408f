"""`nv.export_onnx`, judged in ONNX Runtime."""
