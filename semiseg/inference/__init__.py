"""Using a trained model: checkpoints, tiling, streaming and ONNX."""
