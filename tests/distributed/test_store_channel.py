import os
import pickle
import zlib

import pytest
import torch
import torch.distributed as dist

from megatron_pp import CheckpointError, ParallelConfig
from megatron_pp.checkpoint.distributed_checkpoint import StoredChunk
from megatron_pp.checkpoint.manifest import Manifest
from megatron_pp.checkpoint.saver import Part, Saver
from megatron_pp.distributed import store_channel
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.parallel.zero.state_chunks import WEIGHTS, Chunk


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def read_a_pickle():
    channel = store_channel.StoreChannel(Mesh(ParallelConfig()), int, int)
    key = "1/1" if dist.get_rank() == 0 else "1/answer"
    channel._store = dist.HashStore()
    channel._store.set(key, zlib.compress(pickle.dumps(MakesAFolder())))
    with pytest.raises(dist.DistError, match="something that no rank wrote"):
        channel.ask_rank_0(1, sum)


def test_neither_a_report_nor_an_answer_is_unpickled(ranks):
    ranks.run(2, read_a_pickle)
    assert not os.path.exists("unpickled")


def error_of_a_save(folder):
    mesh = Mesh(ParallelConfig())
    number = Chunk(WEIGHTS, "number", (2,), (mesh.rank,), torch.zeros(1))
    with pytest.raises(CheckpointError) as caught:
        Saver(mesh).save(folder, [number], Manifest({}, 0, 0, 0, {}), {}, background=False, then=None)
    return caught.value.problem, caught.value.advice, caught.value.on_every_rank


@pytest.mark.parametrize(("name", "shown"), [(b"taken; twice", "taken; twice"), (b"caf\xe9", "caf\\udce9")])
def test_an_error_reaches_every_rank_with_its_class_and_advice(ranks, tmp_path, name, shown):
    folder = tmp_path / os.fsdecode(name)
    (folder / "content").mkdir(parents=True)
    expected = f"on rank 0: {tmp_path / shown} already exists", "save under a new name, or delete it first", True
    assert ranks.run(2, error_of_a_save, folder) == [expected] * 2


def test_a_part_with_a_hundred_thousand_chunks_fits_in_one_key():
    shape, size = (256, 2048, 7168), 29_361_234
    chunks = [
        StoredChunk(
            f"weights/layers.{n // 999}.experts.{n}", "torch.float32", shape, (n % 256, 0, 0), shape, n * size, size
        )
        for n in range(100_000)
    ]
    assert len(store_channel._packed(Part({"__0_0.distcp": chunks}, {}, {WEIGHTS}))) < 8_000_000
