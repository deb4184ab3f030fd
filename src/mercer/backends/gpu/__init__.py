"""Tiles on a GPU, through PyTorch and Triton."""
