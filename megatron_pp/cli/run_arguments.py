"""Opens the checkpoint and the tokenizer that a command's arguments name, and checks the ranges of options."""

import argparse
from collections.abc import Mapping

from megatron_pp.checkpoint.assets import records_of_training_data, saved_tokenizer
from megatron_pp.checkpoint.search import find_checkpoint
from megatron_pp.checkpoint.step_folders import Checkpoint
from megatron_pp.data.tokenize.tokenizer import Tokenizer, load_tokenizer
from megatron_pp.data.tokenize.tokenizer_record import first_mismatch
from megatron_pp.data.tokenize.vocabulary import changed_meaning
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import ConfigError
from megatron_pp.launch.recipes import load_plug_ins
from megatron_pp.train.state.resume import saved_loader_state


def require_in_range(args: argparse.Namespace, ranges: Mapping[str, tuple[int, int]]) -> None:
    """Raises ConfigError if an option is out of range. `ranges` maps its name to its lowest and highest value."""
    for name, (lowest, highest) in ranges.items():
        if (value := getattr(args, name)) is not None and not lowest <= value <= highest:
            raise ConfigError(
                f"{flag_of(name)}={value} is out of range", advice=f"it must be from {lowest} to {highest:,}"
            )


def flag_of(name: str) -> str:
    """Returns the flag for a name in argparse's namespace: `--top-k` for `top_k`."""
    return f"--{name.replace('_', '-')}"


def open_run(args: argparse.Namespace) -> tuple[Checkpoint, Tokenizer | None]:
    """Loads the plug-ins, and returns the checkpoint and the tokenizer that the arguments name."""
    load_plug_ins(args.plugins)
    checkpoint = find_checkpoint(args.run_dir, Mesh.alone())
    return checkpoint, tokenizer_of(checkpoint, args)


def tokenizer_of(checkpoint: Checkpoint, args: argparse.Namespace) -> Tokenizer | None:
    """Returns the tokenizer that `--tokenizer` names, else the checkpoint's own, or None if there is neither."""
    own = saved_tokenizer(checkpoint)
    loader_state = saved_loader_state(checkpoint)
    date = loader_state.template_date if loader_state else None
    if args.tokenizer:
        named = load_tokenizer(args.tokenizer, "--tokenizer", date)
        _require_fit(checkpoint, own, named, args.allow_new_vocabulary)
        return named
    if args.allow_new_vocabulary:
        raise ConfigError("--allow-new-vocabulary has no effect without --tokenizer", advice="add that, or drop it")
    return load_tokenizer(own, template_date=date) if own else None


def _require_fit(checkpoint: Checkpoint, own: str | None, named: Tokenizer, allow_new_vocabulary: bool) -> None:
    """Raises ConfigError if `named` has more tokens than the model, or gives ids other meanings than training did.

    It is compared with the checkpoint's `own` tokenizer, or else with the tokenizer records of its training data.
    """
    records = [] if own else records_of_training_data(checkpoint)
    mismatch = first_mismatch(records, named)
    vocab_size = checkpoint.manifest.saved_model_cfg().sizes.vocab
    # An embedding that was sized by the data's highest id has fewer rows than the right tokenizer has tokens.
    made_its_data = bool(records) and mismatch is None
    if named.vocab_size > vocab_size and not made_its_data:
        raise ConfigError(
            f"--tokenizer {named.source} has {named.vocab_size} tokens, and the model only {vocab_size}",
            advice="name the tokenizer that made the training data",
        )
    if allow_new_vocabulary:
        return
    fault = changed_meaning(load_tokenizer(own), named) if own else None
    if mismatch:
        _, difference = mismatch
        fault = f"it {difference}"
    if fault:
        raise ConfigError(
            f"--tokenizer {named.source} is not what {checkpoint.folder} was trained with: {fault}",
            advice="name the tokenizer that made the training data, or pass --allow-new-vocabulary",
        )
