"""Reads what earlier releases stored. There is one module for each stored format.

Each has functions over stored dicts and paths, which the format's reader calls. They write nothing, and import neither
torch nor the rest of the package. These are all the old forms that still open:

- config.yaml, and the configs in checkpoints and mirrors (`config`): version 1 with `model_cfg.norm_backend` and
  `optim_cfg.backend`, or with a pin of a kernel that has been removed (`kernels`).
- Checkpoints (`checkpoint`): version 1, whose tokenizer and base files are in the run's folder. Version 2 without an
  FP8 recipe, without a record of its base, or without saying whether its run kept a frozen reference.
- A checkpoint's identity (`identity`): none at all, or one that does not list the keys that the user set.
- A checkpoint's data-loader state (`data_state`): none at all in version 1. In version 2, one without the held-out
  range of each source, or without the sequence length of each step.
- mirror.json (`mirror`): version 1, without a config or an identity.
- A run's folder (`run_folder`): one without the hidden copy of config.yaml, or without the `output_dir` that it had.
- The token cache (`token_cache`): version 2, with chats that were tokenized under earlier rules.

Two old formats are built again and not read: version 1 of the token cache, and version 1 of the kernel record. Every
other format has had one version, and a field that was added to it has a default.

A run also keeps the behaviour that it began with, which needs the trainer's own objects and so is not here:

- `Identity.began_unrecorded` marks a run that is found by its stored config, and keeps its stored architecture.
- `LoaderState.is_strict` is false for a run that goes on with data which a new run would refuse.
- A run without a data-loader state gets one by opening the data that its config names.
- An export of a checkpoint without a record of its base reads that from the base's own files.

The tests in tests/released open files that earlier releases wrote.
"""
