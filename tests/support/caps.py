"""The lesser GPUs whose paths an H100 can run."""

# Compute capability, and the shared memory that one block may use.
CAPS = {"a100": ((8, 0), 163 << 10), "rtx4090": ((8, 9), 99 << 10)}
