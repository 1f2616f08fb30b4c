"""Turns networks into ONNX graphs, quantises them, and runs them with ONNX Runtime."""
