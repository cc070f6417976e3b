"""The GPU check, which scripts/gpu_check.sh starts. docs/reference/gpu_check.md describes it.

`plan` lists the parts in order. `__main__` chooses among them, `runner` gives each a process, and `results` keeps what
they found across calls. These four never import torch, so that they hold no GPU memory while a part is timed.

The other modules are parts. Each is a program that hands its measurements to `figures.record`.
"""
