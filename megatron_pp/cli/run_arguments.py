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
    """`ranges` has the lowest and the highest value of each option, by its name in `args`."""
    for name, (lowest, highest) in ranges.items():
        if (value := getattr(args, name)) is not None and not lowest <= value <= highest:
            raise ConfigError(
                f"{flag_of(name)}={value} is out of range", advice=f"it must be from {lowest} to {highest:,}"
            )


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def open_run(args: argparse.Namespace) -> tuple[Checkpoint, Tokenizer | None]:
    load_plug_ins(args.plugins)
    checkpoint = find_checkpoint(args.run_dir, Mesh.alone())
    return checkpoint, tokenizer_of(checkpoint, args)


def tokenizer_of(checkpoint: Checkpoint, args: argparse.Namespace) -> Tokenizer | None:
    own, history = saved_tokenizer(checkpoint), saved_loader_state(checkpoint)
    date = history.template_date if history else None
    if args.tokenizer:
        named = load_tokenizer(args.tokenizer, "--tokenizer", date)
        _require_fit(checkpoint, own, named, args.allow_new_vocabulary)
        return named
    if args.allow_new_vocabulary:
        raise ConfigError("--allow-new-vocabulary has no effect without --tokenizer", advice="add that, or drop it")
    return load_tokenizer(own, template_date=date) if own else None


def _require_fit(checkpoint: Checkpoint, own: str | None, named: Tokenizer, allow_new_vocabulary: bool) -> None:
    """Compares `named` with the checkpoint's `own` tokenizer, or else with the records of its token files."""
    records = [] if own else records_of_training_data(checkpoint)
    mismatch, vocab_size = first_mismatch(records, named), checkpoint.manifest.saved_model_cfg().sizes.vocab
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
        fault = f"it {mismatch[1]}"
    if fault:
        raise ConfigError(
            f"--tokenizer {named.source} is not what {checkpoint.folder} was trained with: {fault}",
            advice="name the tokenizer that made the training data, or pass --allow-new-vocabulary",
        )
