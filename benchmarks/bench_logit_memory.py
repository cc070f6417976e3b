"""Measures a step's peak memory with fp32 logits, bf16 logits, the fused loss, and a loss over log-probabilities.

Logit memory is the peak above that of the same model stepping on 8 tokens.
"""

import argparse

import torch
from harness.common import MIB, Remote, hardware
from harness.short import parse_with_short_form

from megatron_pp import MegatronPPModelConfig, OptimConfig, PackedModel
from megatron_pp.device.accelerator import peak_memory_bytes

FORMS = {
    "fp32_output=True": {"fused_loss": False, "fp32_output": True},
    "fp32_output=False": {"fused_loss": False, "fp32_output": False},
    "fused loss": {"fused_loss": True},
    "logprob_loss_fn": {"fused_loss": True},
}


class Measurement:
    def __init__(self, args: argparse.Namespace, form: str) -> None:
        cfg = MegatronPPModelConfig(
            num_layers=1, hidden_size=args.width, vocab_size=args.vocab, compile=None, **FORMS[form]
        )
        self.model, self.vocab = PackedModel(cfg, OptimConfig()), args.vocab
        self.has_own_loss = form == "logprob_loss_fn"

    def peak_after_step(self, tokens: int) -> int:
        batches = [torch.randint(self.vocab, (1, tokens))]
        if self.has_own_loss:  # as in RL: the probabilities of the sampled tokens, then a loss over their ratios
            (old,) = self.model.logprobs(batches)
            self.model.forward_backward(batches, logprob_loss_fn=lambda new, _: -(new - old).exp().sum())
        else:
            self.model.forward_backward(batches)
        self.model.optimizer_step()
        return peak_memory_bytes(self.model.mesh.device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"vocab": 248_320, "tokens": 4096, "width": 64}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parse_with_short_form(parser, tokens=2048, vocab=128_256)
    print(f"{hardware()}\n{vars(args)}\n{'':20}{'peak MiB':>10}{'logit MiB':>11}{'of True':>9}")
    logit_memory = {}
    for form in FORMS:
        remote = Remote(Measurement, args, form)
        baseline, peak = remote.call("peak_after_step", 8), remote.call("peak_after_step", args.tokens)
        remote.close()
        logit_memory[form] = peak - baseline
        share = logit_memory[form] / logit_memory["fp32_output=True"]
        print(f"{form:20}{peak / MIB:>10,.0f}{logit_memory[form] / MIB:>11,.0f}{share:>9.3f}")


if __name__ == "__main__":
    main()
