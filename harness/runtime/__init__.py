"""A compiled model on an Npu."""
