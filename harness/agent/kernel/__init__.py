"""The NPU of a Linux board: through Arm's binding where there is one, and else the kernel."""
