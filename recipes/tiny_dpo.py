"""Direct preference optimization of tiny.py's model, against a frozen copy of the model that it starts from.

Alone it tunes a random model to prefer answers in capitals. Give it a trained model, and your own pairs:

python recipes/tiny_dpo.py
python recipes/tiny_dpo.py checkpoint_cfg.init_from=RUN_DIR data_cfg.source.path=pairs.jsonl trainer_cfg.loss.beta=0.2
"""

import json
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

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
)

# A pair is one row of two documents, so that no layout or micro-batch size can part it.
CHOSEN, REJECTED = 0, 1
NO_TARGET = -100
FIELDS = "prompt", "chosen", "rejected"
WORDS = "red", "green", "blue", "cat", "dog", "bird", "runs", "sleeps", "sings", "here", "there", "today"


@dataclass
class DPO(LossPlugIn, tag="dpo"):
    beta: float = 0.1
    """The higher, the closer the model stays to the reference."""

    def build(self, frozen_reference: Callable[[], PackedModel]) -> Loss:
        if not self.beta > 0:
            raise ConfigError(f"trainer_cfg.loss.beta={self.beta} is out of range; it must be above 0")
        reference = frozen_reference()

        def add_reference(batches: list[dict]) -> list[dict]:
            logprobs = reference.logprobs(batches)
            return [batch | {"reference": own} for batch, own in zip(batches, logprobs, strict=True)]

        return Loss(logprob_loss_fn=self.loss, prepare=add_reference, per_sample=True)

    def loss(self, logprobs: Tensor, batch: dict) -> Tensor:
        log_ratios = logprobs - batch["reference"]  # [pairs, seq], and 0 outside the responses
        margins = torch.where(batch["document_ids"] == CHOSEN, log_ratios, -log_ratios).sum(1)
        return -torch.nn.functional.logsigmoid(self.beta * margins).sum()


@dataclass
class PreferencePairs(DataPlugIn, tag="preference_pairs"):
    path: str | None = None
    """A JSONL file whose lines have the texts prompt, chosen and rejected. Unset is a built-in set."""
    val_fraction: float = 0.05
    """Share of the pairs, from the end, held out for validation."""

    def build(self, seq_len: int, seed: int, tokenizer: Tokenizer) -> DataSource:
        if not 0 <= self.val_fraction < 1:
            raise ConfigError(f"data_cfg.source.val_fraction={self.val_fraction} must be at least 0 and below 1")
        rows = []
        for place, texts in read_pairs(self.path) if self.path else built_in_pairs():
            rows.append(row_of(texts, tokenizer))
            if (length := len(rows[-1]["input_ids"])) > seq_len:
                raise DataError(f"{place} needs {length} tokens for both answers; raise data_cfg.seq_len={seq_len}")
        cut = len(rows) - int(self.val_fraction * len(rows))
        return DataSource(rows[:cut], rows[cut:], tokenizer=tokenizer)


def row_of(texts: list[str], tokenizer: Tokenizer) -> dict[str, list[int]]:
    """The prompt with the chosen response, then with the rejected one. Only the responses are targets."""
    prompt, *responses = (ids.tolist() for ids in tokenizer.encode(texts))
    prompt = tokenizer.start_ids + prompt
    row = {"input_ids": [], "targets": [], "document_ids": []}
    for document, response in zip((CHOSEN, REJECTED), responses, strict=True):
        row["input_ids"] += prompt + response
        row["targets"] += [NO_TARGET] * (len(prompt) - 1) + response + [tokenizer.end_id]
        row["document_ids"] += [document] * (len(prompt) + len(response))
    return row


def built_in_pairs() -> Iterator[tuple[str, list[str]]]:
    dice = random.Random(0)
    for number in range(640):
        text = " ".join(dice.sample(WORDS, 3))
        yield f"built-in pair {number}", [f"Say {text}: ", text.upper(), text]


def read_pairs(path: str) -> Iterator[tuple[str, list[str]]]:
    try:
        lines = Path(path).expanduser().read_bytes().splitlines()
    except OSError as error:
        raise DataError(f"cannot read data_cfg.source.path={path}: {error.strerror}; name a JSONL file") from None
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        place = f"{path}, line {number},"
        try:
            record = json.loads(line)
            json.dumps(record, ensure_ascii=False).encode()  # JSON allows half an emoji, which no tokenizer takes
        except ValueError as error:
            raise DataError(f"{place} is not JSON in UTF-8 ({error}); write one object a line") from None
        texts = [record.get(field) if isinstance(record, dict) else None for field in FIELDS]
        if not all(isinstance(text, str) for text in texts) or not texts[0]:
            raise DataError(f"{place} is not a pair; give it a prompt that is not empty, chosen and rejected, as texts")
        yield place, texts


def experiment() -> Experiment:
    exp = load_recipe("tiny")
    exp.data_cfg = DataConfig(source=PreferencePairs(), seq_len=96)
    exp.optim_cfg = OptimConfig(lr=1e-4, warmup_iters=5, weight_decay=0.0)
    exp.trainer_cfg.loss = DPO()
    exp.trainer_cfg.train_iters, exp.trainer_cfg.eval_interval = 40, 10
    return exp


if __name__ == "__main__":
    lm_trainer.main(experiment())
