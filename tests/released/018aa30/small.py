"""The recipe of the stored runs, with their plug-ins. It runs under commit 018aa30 and must keep running unchanged."""

import os
import random
from dataclasses import dataclass
from pathlib import Path

import fsspec

import megatron_pp as mpp


@dataclass
class Sums(mpp.DataPlugIn, tag="stored_sums"):
    """A list of sums, which is shuffled in each epoch."""

    below: int = 10

    def build(self, seq_len, seed, tokenizer):
        texts = [f"{a}+{b}={a + b}" for a in range(self.below) for b in range(3)]
        samples = [{"input_ids": [*ids.tolist(), tokenizer.end_id]} for ids in tokenizer.encode(texts)]
        return mpp.DataSource(samples[4:], validation=samples[:4], tokenizer=tokenizer)


@dataclass
class Spike(mpp.DataPlugIn, tag="stored_spike"):
    """Endless samples of two tokens, except that steps 27 and 28 have only other ones."""

    def build(self, seq_len, seed, tokenizer):
        def sample(number):
            tokens = range(2, 16) if number // 4 + 1 in (27, 28) else range(2)
            return {"input_ids": random.Random(number).choices(tokens, k=16)}

        return mpp.DataSource(sample, vocab_size=16)


@dataclass
class Tethered(mpp.LossPlugIn, tag="stored_tethered"):
    """Cross-entropy, plus the squared distance from the frozen reference's log-probabilities."""

    def build(self, frozen_reference):
        reference = frozen_reference()

        def prepare(batches):
            return [it | {"reference": own} for it, own in zip(batches, reference.logprobs(batches), strict=True)]

        def loss(logprobs, batch):
            return ((logprobs - batch["reference"]).square() - logprobs).sum()

        return mpp.Loss(logprob_loss_fn=loss, prepare=prepare)


class FolderStore(fsspec.AbstractFileSystem):
    """Serves the current folder as stored://, with addresses and versions that are the same on any machine."""

    protocol = "stored"

    def info(self, path, **_):
        path = self._strip_protocol(path)
        kind = "directory" if os.path.isdir(path) else "file"
        return {"name": path, "size": os.path.getsize(path), "type": kind, "ETag": "1"}

    def ls(self, path, **_):
        return [self.info(str(child)) for child in Path(self._strip_protocol(path)).iterdir()]

    def cat_file(self, path, start=None, end=None, **_):
        return Path(self._strip_protocol(path)).read_bytes()[start:end]


fsspec.register_implementation("stored", FolderStore, clobber=True)


def experiment():
    # Wide initial weights and a high rate make every setting show in the curve.
    return mpp.Experiment(
        model_cfg=mpp.MegatronPPModelConfig(
            num_layers=1,
            hidden_size=8,
            ffn_hidden_size=8,
            num_attention_heads=1,
            init_std=0.5,
            params_dtype="float32",
            compile=None,
        ),
        data_cfg=mpp.DataConfig(seq_len=16),
        optim_cfg=mpp.OptimConfig(lr=0.03),
        trainer_cfg=mpp.TrainerConfig(train_iters=6, global_batch_size=4, micro_batch_size=2, eval_interval=2),
        monitor_cfg=mpp.MonitorConfig(tensorboard=False),
    )


if __name__ == "__main__":
    mpp.lm_trainer.main(experiment())
