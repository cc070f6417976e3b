"""Lets a background thread on every rank report to rank 0, and hear its answer.

It goes through the job's store: one connection for each rank, where a gloo group would open one for each pair. It also
never mixes with the collectives of training, and never touches a GPU. The store has no password, so what is read from
it is only ever decoded as plain data of a declared type.
"""

import secrets
import zlib
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgspec
import torch.distributed as dist

from megatron_pp.distributed.mesh import Mesh

Report = TypeVar("Report")
Answer = TypeVar("Answer")


def connect_to_job_store(mesh: Mesh) -> dist.Store:
    """Opens a new connection to the job's store, with keys of its own. Every rank of a job of several calls it."""
    assert dist.group.WORLD is not None
    shared: Any = dist.group.WORLD.get_group_store()
    store = shared.clone()  # a call that waits blocks its whole connection
    store.set_timeout(mesh.default_timeout)
    return dist.PrefixStore(f"megatron_pp/{mesh.broadcast_object(secrets.token_hex(8))}", store)


class StoreChannel(Generic[Report, Answer]):
    """A gather to rank 0 and a broadcast back, through the job's store.

    Every rank builds one, on the thread that trains. One thread at a time may use it.
    """

    def __init__(self, mesh: Mesh, report_type: Any, answer_type: Any) -> None:
        """Takes the two types as annotations that msgspec can decode, such as `list[int] | None`."""
        self._mesh = mesh
        self._rank = mesh.rank
        self._size = mesh.world_size
        self._round = 0
        self._report_decoder = msgspec.msgpack.Decoder(report_type)
        self._answer_decoder = msgspec.msgpack.Decoder(answer_type)
        if self._size > 1 and mesh.device.type != "meta":
            self._store = connect_to_job_store(mesh)

    def ask_rank_0(self, report: Report, answer: Callable[[list[Report]], Answer]) -> Answer:
        """Sends `report` to rank 0, and returns on every rank what `answer` makes of all ranks' reports there.

        `answer` must not raise. Raises `dist.DistError` if a rank does not take part, or if the store holds something
        of another type.
        """
        if self._size == 1:
            return answer([report])
        self._round += 1
        self._store.set_timeout(self._mesh.current_timeout)
        store = self._store
        answer_key = self._key("answer")
        count_key = self._key("heard")
        end_key = self._key("end")
        if self._rank:
            store.set(self._key(self._rank), _packed(report))
            result = _unpacked(store.get(answer_key), self._answer_decoder)
            if store.add(count_key, 1) == self._size - 1:
                store.set(end_key, "")
            return result
        report_keys = [self._key(rank) for rank in range(1, self._size)]
        result = answer([report, *(_unpacked(data, self._report_decoder) for data in store.multi_get(report_keys))])
        store.set(answer_key, _packed(result))
        store.wait([end_key])  # this process hosts the store, so it stays until all have the answer
        for key in (*report_keys, answer_key, count_key, end_key):
            store.delete_key(key)
        return result

    def _key(self, name: int | str) -> str:
        return f"{self._round}/{name}"


def _packed(value: Any) -> Any:
    return zlib.compress(msgspec.msgpack.encode(value), level=1)  # a store takes at most 8 MB for a key


def _unpacked(data: bytes, decoder: msgspec.msgpack.Decoder) -> Any:
    try:
        return decoder.decode(zlib.decompress(data))
    except (zlib.error, msgspec.DecodeError) as error:
        raise dist.DistStoreError(f"the job's store holds something that no rank wrote: {error}") from error
