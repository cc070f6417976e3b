"""The head's matmuls are padded to aligned shapes, and nothing else sees the padding."""

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_pp import PackedModel
from megatron_pp.checkpoint.distributed_checkpoint import TensorReader
from megatron_pp.device.accelerator import HOST
from megatron_pp.families.build import build_decoder
from megatron_pp.model.modules.pack import Pack
from megatron_pp.parallel.zero.state_chunks import whole_chunk
from tests.helpers import OPTIM, gradients_of, random_batch, tiny_model, weights_of

VOCAB = 131
FORMS = pytest.mark.parametrize(
    "form", [{}, {"fused_loss": False}, {"tie_embeddings": True}], ids=["fused", "unfused", "tied"]
)


class ProductSizes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "mm" in str(op):
            self.sizes.update(size for arg in args if torch.is_tensor(arg) for size in (*arg.shape, *arg.stride()))
        return op(*args, **kwargs or {})


@FORMS
def test_no_matmul_has_the_vocabularys_odd_size(form):
    model = PackedModel(tiny_model(num_layers=1, vocab_size=VOCAB, **form), OPTIM)
    with ProductSizes() as matmuls:
        model.forward_backward([random_batch(0)])
    assert VOCAB not in matmuls.sizes and 192 in matmuls.sizes


@FORMS
def test_steps_logits_and_checkpoints_are_those_of_the_unpadded_model(form, tmp_path):
    cfg, batch = tiny_model(num_layers=1, vocab_size=VOCAB, **form), random_batch(0, documents=1)
    model, plain = PackedModel(cfg, OPTIM), build_decoder(cfg.resolved())
    for _ in range(3):  # an update must leave the padding at zero
        plain.load_state_dict(weights_of(model), strict=False)
        plain.zero_grad()
        logits = plain(batch["input_ids"], Pack.of(batch["document_ids"], HOST))
        loss = cross_entropy(logits[:, :-1].flatten(0, 1), batch["input_ids"][:, 1:].flatten())
        loss.backward()
        (found,) = model.forward([batch])
        torch.testing.assert_close(found.view(-1), logits.view(-1))
        assert model.forward_backward([batch]).loss == pytest.approx(loss.item())
        expected = {name: weight.grad for name, weight in plain.named_parameters()}
        torch.testing.assert_close(gradients_of(model), expected)
        assert model.optimizer_step().num_zeros == sum(int((grad == 0).sum()) for grad in expected.values())
    model.save_checkpoint(tmp_path / "saved")
    name = "embedding.weight" if cfg.tie_embeddings else "head.weight"
    TensorReader(tmp_path / "saved").read_into([whole_chunk(name, stored := torch.empty(VOCAB, 32))])
    assert torch.equal(stored, weights_of(model)[name])
