"""Finds the vocabulary size for a plan without reading the data, to which a recipe may leave it."""

from dataclasses import replace

from megatron_pp.checkpoint.step_folders import Checkpoint
from megatron_pp.config.data import BUILTIN_CORPUS
from megatron_pp.data.tokenize.tokenizer import load_tokenizer
from megatron_pp.experiment.experiment import Experiment


def vocabulary_without_data(exp: Experiment, checkpoint: Checkpoint | None) -> int | None:
    """Returns the size that training will find, or None if only the data can tell. `checkpoint` has the starting
    weights."""
    if size := exp.model_cfg.vocab_size or (checkpoint and checkpoint.manifest.model_cfg["vocab_size"]):
        return size
    cfg = exp.data_cfg
    if cfg.source is None and (cfg.tokenizer or all(phase.paths == [BUILTIN_CORPUS] for phase in cfg.by_phase())):
        return load_tokenizer(cfg.tokenizer).vocab_size
    return None


def with_vocabulary(exp: Experiment, size: int) -> Experiment:
    return replace(exp, model_cfg=replace(exp.model_cfg, vocab_size=size))
