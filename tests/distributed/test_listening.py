"""A job listens on as few addresses as it can. The tests that take `nodes` run in network namespaces of their own."""

import contextlib
import functools
import json
import os
import re
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from megatron_pp import Callback, ConfigError
from megatron_pp.distributed import rendezvous
from megatron_pp.distributed.sockets import LOOPBACK, listen
from megatron_pp.fault_tolerance.watchdog import heartbeat_sockets
from tests.distributed.nodes import can_make_nodes, enter, on_node, two_nodes
from tests.forking import start_python
from tests.helpers import ROOT
from tests.jobs import ENDLESS, outside_slurm, quick_experiment, run_ranks, wait_until
from tests.long import long_case
from tests.processes import kill_with_descendants

PORT = 29500


@pytest.fixture
def own_variables(monkeypatch):
    variables = {name: value for name, value in os.environ.items() if "SOCKET_IFNAME" not in name}
    monkeypatch.setattr(os, "environ", variables)
    return variables


def test_callers_that_are_no_ranks_hold_nobody_up(own_variables):
    listener = listen(LOOPBACK)
    endpoint = listener.getsockname()
    with socket.create_connection(endpoint), socket.create_connection(endpoint) as health_check:
        socket.create_connection(endpoint).close()
        health_check.sendall(b"GET /healthz HTTP/1.1\r\n\r\n")
        with ThreadPoolExecutor() as pool:
            first = pool.submit(rendezvous._host, listener, 2, lambda: None)
            rendezvous.store_at(*endpoint, 1, 2, is_one_node=True).set("key", "value")
            assert first.result().get("key") == b"value"


def test_a_rank_hears_at_once_that_rank_0_has_given_up(own_variables):
    listener, welcomed, greet = listen(LOOPBACK), threading.Event(), rendezvous._greet

    def give_up_on_the_third():
        if welcomed.is_set():
            raise TimeoutError

    with ThreadPoolExecutor() as pool, pytest.MonkeyPatch.context() as patch:
        patch.setattr(rendezvous, "_greet", lambda *args: (greet(*args), welcomed.set())[0])
        pool.submit(rendezvous._host, listener, 3, give_up_on_the_third)
        with pytest.raises(ConfigError, match="rank 0 ended before all ranks had arrived"):
            rendezvous.store_at(*listener.getsockname(), 1, 3, is_one_node=True)


@pytest.mark.parametrize(
    ("chosen", "nccl_conf", "expected"),
    [
        ({}, "NCCL_DEBUG=WARN\n", ("lo", "lo")),
        ({"GLOO_SOCKET_IFNAME": "eth1", "NCCL_SOCKET_IFNAME": "ib0"}, "", ("eth1", "ib0")),
        ({}, "NCCL_DEBUG=WARN\nNCCL_SOCKET_IFNAME=ib0\n", ("lo", None)),
    ],
)
def test_gloo_and_nccl_stay_on_loopback_unless_the_user_chose(chosen, nccl_conf, expected, own_variables, tmp_path):
    (tmp_path / "nccl.conf").write_text(nccl_conf)
    own_variables.update(chosen, NCCL_CONF_FILE=str(tmp_path / "nccl.conf"))
    rendezvous.store_at(LOOPBACK, 0, 0, 1, is_one_node=True)
    assert (own_variables.get("GLOO_SOCKET_IFNAME"), own_variables.get("NCCL_SOCKET_IFNAME")) == expected


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    if not can_make_nodes():
        pytest.skip("this machine allows no network namespaces")
    with two_nodes(tmp_path_factory.mktemp("nodes")) as made:
        yield made


def listeners_of(process):
    return [it.laddr for it in process.net_connections("tcp") if it.status == psutil.CONN_LISTEN]


@dataclass
class Probe(Callback):
    """Puts each rank on its node, and records what it listens on."""

    nodes: list
    opened = []  # noqa: RUF012

    def prepare(self, rank):
        enter(self.nodes[rank])
        create, heartbeat_sockets._MAX_CHILDREN = socket.create_server, 2

        def recording(endpoint, **options):
            self.opened.append(endpoint[0] or "*")
            return create(endpoint, **options)

        socket.create_server = recording

    def on_start(self, run):
        still_open = sorted({it.ip for it in listeners_of(psutil.Process())})
        Path(f"{run.output_dir}.{run.rank}.json").write_text(json.dumps([self.opened, still_open]))


def listening(nodes, places, variables, dataset, tmp_path, *overrides):
    """Trains a step. Returns, for each rank, the addresses of our own listeners in order, and of all that stay open."""
    exp = quick_experiment(dataset, tmp_path / "run", "train_iters=1", f"global_batch_size={len(places)}", *overrides)
    probe = Probe([nodes[place] for place in places])

    def environment(rank):
        shared = {"MASTER_PORT": str(PORT), "SLURMD_NODENAME": f"node{places[rank]}"}
        return shared | {"RANK": str(rank), "WORLD_SIZE": str(len(places))} | variables(rank)

    statuses, logs = run_ranks(exp, [probe], len(places), environment, probe.prepare)
    assert not any(statuses), logs
    return [json.loads((tmp_path / f"run.{rank}.json").read_text()) for rank in range(len(places))]


@pytest.mark.parametrize(
    ("variables", "handshake"),
    [
        ({"MASTER_ADDR": "127.0.0.1"}, LOOPBACK),
        ({"MASTER_ADDR": "10.1.0.1"}, "*"),
        long_case({"MASTER_ADDR": "first"}, "*"),
        long_case({"MASTER_ADDR": "10.1.0.1", "LOCAL_WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "0"}, LOOPBACK),
        long_case({"MASTER_ADDR": "10.1.0.1", "LOCAL_WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "0"}, "*"),
    ],
    ids=["loopback", "own-address", "own-name", "one-torchrun", "two-torchruns"],
)
def test_a_job_on_one_node_listens_on_loopback(nodes, variables, handshake, dataset, tmp_path):
    first, second = listening(nodes, [0, 0], lambda _: variables, dataset, tmp_path)
    assert first == [[handshake, LOOPBACK, LOOPBACK], [LOOPBACK]] and second == [[], [LOOPBACK]]


@pytest.mark.parametrize(
    ("host", "address", "places"),
    [
        ("first", "10.1.0.1", [0, 0, 1]),
        long_case("fd01::1", "fd01::1", [0, 0, 1]),
        long_case("10.2.0.1", "10.2.0.1", [0, 1]),
    ],
)
def test_a_job_on_two_nodes_listens_on_the_address_that_the_other_uses(nodes, host, address, places, dataset, tmp_path):
    variables = {"MASTER_ADDR": host, "GLOO_SOCKET_IFNAME": "near"}
    (opened, still_open), *_ = listening(nodes, places, lambda _: variables, dataset, tmp_path)
    assert opened == ["*", address, address] and set(still_open) == {address, "10.1.0.1"}


@pytest.mark.long
def test_a_parent_on_another_node_listens_for_heartbeats_on_its_own_address(nodes, dataset, tmp_path):
    variables = {"MASTER_ADDR": "first", "GLOO_SOCKET_IFNAME": "near"}
    _, (opened, _), *_ = listening(nodes, [0, 1, 1, 0], lambda _: variables, dataset, tmp_path)
    assert opened == ["10.1.0.2"]


@pytest.mark.long
def test_ranks_that_come_over_two_networks_all_reach_the_store(nodes, dataset, tmp_path):
    def variables(rank):
        return {"MASTER_ADDR": ["10.1.0.1", "10.1.0.1", "10.2.0.1"][rank], "GLOO_SOCKET_IFNAME": "near"}

    (opened, _), *_ = listening(nodes, [0, 1, 1], variables, dataset, tmp_path)
    assert opened == ["*", "*", "10.1.0.1"]


FORWARD_A_PORT = """
import contextlib, socket, sys, threading

def copy(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)

server = socket.create_server((sys.argv[1], int(sys.argv[3])))
print(flush=True)
while True:
    caller = server.accept()[0]
    try:
        callee = socket.create_connection((sys.argv[2], int(sys.argv[3])))
    except OSError:
        caller.close()
        continue
    for ends in ((caller, callee), (callee, caller)):
        threading.Thread(target=copy, args=ends).start()
"""


def test_master_addr_may_be_a_service_that_forwards_the_port(nodes, dataset, tmp_path):
    variables = {"MASTER_ADDR": "10.2.0.2", "GLOO_SOCKET_IFNAME": "near"}
    command = *on_node(nodes[1]), sys.executable, "-c", FORWARD_A_PORT, "10.2.0.2", "10.1.0.1", str(PORT)
    with subprocess.Popen(command, stdout=subprocess.PIPE) as service:
        try:
            service.stdout.readline()
            first, *_ = listening(nodes, [0, 0, 1], lambda _: variables, dataset, tmp_path, "heartbeat_timeout=None")
        finally:
            service.kill()
    assert first == [["*", "10.1.0.1"], ["10.1.0.1"]]


def test_heartbeats_are_awaited_on_every_address_only_behind_a_nat(monkeypatch):
    routes = {
        "10.1.0.1": heartbeat_sockets.Route("10.1.0.1", "10.1.0.1"),
        "10.9.0.9": heartbeat_sockets.Route("10.1.0.1", "10.9.0.9"),
    }
    monkeypatch.setattr(heartbeat_sockets, "route_to", routes.get)
    found = [
        heartbeat_sockets._address_for_children(0, "ab", [route, route._replace(source="10.1.0.2")])
        for route in routes.values()
    ]
    assert found == ["10.1.0.1", heartbeat_sockets.EVERY_ADDRESS]


@contextlib.contextmanager
def torchrun(exp, log, options, variables, node=None):
    recipe = log.with_suffix(".yaml")
    recipe.write_text(exp.to_yaml())
    arguments = "-m", "torch.distributed.run", *options, "-m", "megatron_pp", "train", recipe
    process = start_python(arguments, log, outside_slurm() | variables, node and functools.partial(enter, node))
    try:
        yield process
    finally:
        kill_with_descendants(process)
        process.wait()


def ranks_of_start(number, launcher, log):
    wait_until(lambda: log.read_text().count("layout:") == number or launcher.poll() is not None, log)
    assert launcher.poll() is None, log.read_text()
    return launcher.children()


def test_the_documented_torchrun_command_listens_on_loopback_alone_also_after_a_restart(dataset, tmp_path):
    page = (ROOT / "docs/reference/fault_tolerance.md").read_text().replace("\\\n", "")
    variable, value, options = re.search(r"^(\w+)=(\w+) torchrun (.*store_type=file.*) recipes/", page, re.M).groups()
    exp, log = quick_experiment(dataset, tmp_path / "run", *ENDLESS), tmp_path / "run.log"
    variables = {variable: value, "TMPDIR": str(tmp_path)}
    with torchrun(exp, log, [*options.split(), "--max-restarts=1"], variables) as launcher:
        for number in (1, 2):
            ranks = ranks_of_start(number, launcher, log)
            assert not listeners_of(launcher) and {it.ip for rank in ranks for it in listeners_of(rank)} == {LOOPBACK}
            ranks[0].kill()


LIST_LISTENERS = """
import psutil, sys
print(*(it.laddr.ip for it in psutil.net_connections("tcp") if it.status == "LISTEN" and str(it.pid) in sys.argv))
"""


def addresses_of(ranks, node):
    command = *on_node(node), sys.executable, "-c", LIST_LISTENERS, *(str(rank.pid) for rank in ranks)
    return set(subprocess.check_output(command, text=True).split())


def torchrun_on(nodes, number, counts, exp):
    """Starts torchrun with two ranks on node 1, or with one on node 2. Gloo has the far network to itself."""
    options = (
        *(f"--nnodes={counts}", f"--nproc-per-node={3 - number}", f"--local-addr=10.1.0.{number}"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=10.1.0.1", f"--rdzv-conf=last_call_timeout=1,is_host={number == 1}"),
    )
    variables = {
        "GLOO_SOCKET_IFNAME": "far",
        "SLURMD_NODENAME": f"node{number}",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1" if ":" in counts else "0",
    }
    return torchrun(exp, Path(f"node{number}.log").absolute(), options, variables, nodes[number - 1])


@pytest.mark.long
def test_the_ranks_of_two_torchruns_meet_on_the_address_between_them(nodes, dataset, tmp_path):
    exp = quick_experiment(dataset, tmp_path / "run", *ENDLESS, "global_batch_size=6")
    with torchrun_on(nodes, 1, "2", exp) as first, torchrun_on(nodes, 2, "2", exp):
        assert addresses_of(ranks_of_start(1, first, Path("node1.log")), nodes[0]) == {"10.1.0.1", "10.2.0.1"}


@pytest.mark.long
def test_an_elastic_job_leaves_loopback_when_a_second_node_joins(nodes, dataset, tmp_path):
    exp, log = quick_experiment(dataset, tmp_path / "run", *ENDLESS, "global_batch_size=6"), Path("node1.log")
    with torchrun_on(nodes, 1, "1:2", exp) as first:
        assert addresses_of(ranks_of_start(1, first, log), nodes[0]) == {LOOPBACK, "10.2.0.1"}
        with torchrun_on(nodes, 2, "1:2", exp):
            assert addresses_of(ranks_of_start(2, first, log), nodes[0]) == {"10.1.0.1", "10.2.0.1"}
