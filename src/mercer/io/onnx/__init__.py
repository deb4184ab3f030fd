"""Writing fitted models as ONNX graphs, in float64."""
