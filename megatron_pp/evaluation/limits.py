"""Works out how long a task's requests may be and where generation stops, as on an export of the checkpoint."""

from typing import NamedTuple

from megatron_pp.checkpoint.assets import base_config
from megatron_pp.checkpoint.huggingface.exported_configs import stop_ids
from megatron_pp.checkpoint.step_folders import Checkpoint
from megatron_pp.config.schema.limits import MAX_SCORED_TOKENS
from megatron_pp.data.tokenize.tokenizer import Tokenizer
from megatron_pp.errors import ConfigError
from megatron_pp.evaluation.settings import Settings


class Limits(NamedTuple):
    """These are the model's limits on a task's requests."""

    max_length: int
    """The most tokens that the model is given at once."""
    vocab_size: int
    stop_ids: list[int]

    @staticmethod
    def of(checkpoint: Checkpoint, settings: Settings, tokenizer: Tokenizer, max_length: int | None) -> "Limits":
        """Returns a checkpoint's limits. `max_length` defaults to the longest context of the run or of its base
        model."""
        of_the_base = base_config(checkpoint).get("max_position_embeddings")
        if not (max_length := max_length or max(of_the_base or 0, settings.longest_length or 0)):
            raise ConfigError(
                f"{checkpoint.folder} records no sequence length", advice="give the model's with --max-length"
            )
        return Limits(
            min(max_length, MAX_SCORED_TOKENS), settings.exp.model_cfg.sizes.vocab, stop_ids(checkpoint, tokenizer)
        )

    def row_lengths(self, seq_len: int) -> list[int]:
        """Returns the lengths that rows may be packed to: from `seq_len`, doubling up to `max_length`.

        Rows of the full length, such as 131,072, would be too slow for short requests.
        """
        lengths = [min(seq_len, self.max_length)]
        while lengths[-1] < self.max_length:
            lengths.append(min(2 * lengths[-1], self.max_length))
        return lengths
