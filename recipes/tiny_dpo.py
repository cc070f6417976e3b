"""Trains tiny.py's model with direct preference optimization (DPO), against a frozen copy of its initial weights.

By default it teaches a random model to prefer answers in capitals. You can give it a trained model and your own pairs:

python recipes/tiny_dpo.py
python recipes/tiny_dpo.py checkpoint_cfg.init_from=RUN_DIR data_cfg.source.path=pairs.jsonl trainer_cfg.loss.beta=0.2
"""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_pp import (
    ConfigError,
    DataConfig,
    DataError,
    DataPlugIn,
    DataSource,
    Experiment,
    Loss,
    LossPlugIn,
    OptimConfig,
    PackedModel,
    Tokenizer,
    lm_trainer,
    load_recipe,
    read_preference_pairs,
)

# Both responses of a preference pair are packed into one row, so that no layout or micro-batch size can separate them.
# The chosen response's documents have even ids, and the rejected one's have odd ids.
CHOSEN, REJECTED = 0, 1
WORDS = "red", "green", "blue", "cat", "dog", "bird", "runs", "sleeps", "sings", "here", "there", "today"


@dataclass
class DPO(LossPlugIn, tag="dpo"):
    """The plug-in for `trainer_cfg.loss` that computes the DPO loss."""

    beta: float = 0.1
    """The strength of the KL penalty. A higher value keeps the model closer to the reference."""

    def build(self, frozen_reference: Callable[[], PackedModel]) -> Loss:
        if not self.beta > 0:
            raise ConfigError(f"trainer_cfg.loss.beta={self.beta} is out of range; it must be above 0")
        reference = frozen_reference()

        def add_reference(batches: list[dict]) -> list[dict]:
            logprobs = reference.logprobs(batches)
            return [batch | {"reference": values} for batch, values in zip(batches, logprobs, strict=True)]

        return Loss(logprob_loss_fn=self.loss, prepare=add_reference, per_sample=True)

    def loss(self, logprobs: Tensor, batch: dict) -> Tensor:
        """Returns the sum of the losses of a micro-batch's preference pairs."""
        log_ratios = logprobs - batch["reference"]  # [pairs, seq], and 0 outside the responses
        margins = torch.where(batch["document_ids"] % 2 == CHOSEN, log_ratios, -log_ratios).sum(1)
        return -torch.nn.functional.logsigmoid(self.beta * margins).sum()


@dataclass
class PreferencePairs(DataPlugIn, tag="preference_pairs"):
    """The plug-in for `data_cfg.source` that reads preference pairs, and packs each into one row."""

    path: str | None = None
    """A file, folder or glob of records with prompt, chosen and rejected. If it is unset, built-in pairs are used."""
    val_fraction: float = 0.05
    """The fraction of the pairs that is held out for validation. They are taken from the end."""
    allow_dropping: list[str] | None = None
    """The content that the chat template may leave out, as in data_cfg.allow_dropping."""

    def build(self, seq_len: int, seed: int, tokenizer: Tokenizer) -> DataSource:
        if not 0 <= self.val_fraction < 1:
            raise ConfigError(f"data_cfg.source.val_fraction={self.val_fraction} must be at least 0 and below 1")
        pairs, chat_format = read_preference_pairs(self.path or list(built_in_pairs()), tokenizer, self.allow_dropping)
        rows = []
        for location, chosen, rejected in pairs:
            rows.append(row_of(chosen, rejected))
            if (length := len(rows[-1]["input_ids"])) > seq_len:
                raise DataError(f"{location} needs {length} tokens for both answers; raise data_cfg.seq_len={seq_len}")
        num_train = len(rows) - int(self.val_fraction * len(rows))
        return DataSource(rows[:num_train], rows[num_train:], tokenizer=tokenizer, chat_format=chat_format)


def row_of(chosen: list[dict], rejected: list[dict]) -> dict[str, list[int]]:
    """Packs the prompt with the chosen response, then the prompt with the rejected one. Only responses are targets."""
    row = {"input_ids": [], "targets": [], "document_ids": []}
    for side, documents in ((CHOSEN, chosen), (REJECTED, rejected)):
        for number, document in enumerate(documents):
            row["input_ids"] += document["input_ids"]
            row["targets"] += document["targets"]
            row["document_ids"] += [2 * number + side] * len(document["targets"])
    return row


def built_in_pairs() -> Iterator[dict[str, str]]:
    """Yields toy pairs whose prompt names three words. The chosen response repeats them in capitals."""
    rng = random.Random(0)
    for _ in range(640):
        text = " ".join(rng.sample(WORDS, 3))
        yield {"prompt": f"Say {text}: ", "chosen": text.upper(), "rejected": text}


def experiment() -> Experiment:
    exp = load_recipe("tiny")
    exp.data_cfg = DataConfig(source=PreferencePairs(), seq_len=96)
    exp.optim_cfg = OptimConfig(lr=1e-4, warmup_iters=5, weight_decay=0.0)
    exp.trainer_cfg.loss = DPO()
    exp.trainer_cfg.train_iters = 40
    exp.trainer_cfg.eval_interval = 10
    return exp


if __name__ == "__main__":
    lm_trainer.main(experiment())
