"""What FSDP, DTensor and torch.distributed.checkpoint need of the modules. docs/data-parallelism.md has the behaviour.

Importing any of those takes a second, so these files do it only when they meet one.
"""
