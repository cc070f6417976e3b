"""What needs no model does not import torch. Only a fresh process can show that, so each test starts one."""

import ast
import importlib
import json
from pathlib import Path

import pytest

import megatron_pp
from tests.helpers import command

WITHOUT_TORCH = """
import runpy, sys

def run(module, *arguments, status=0):
    sys.argv = [module, *arguments]
    try:
        runpy.run_module(module, run_name="__main__")
        ended_with = 0
    except SystemExit as stop:
        ended_with = stop.code
    assert ended_with == status, f"{arguments} ended with {ended_with}"
    assert "torch" not in sys.modules, f"{arguments} imported torch"

import megatron_pp
from megatron_pp.cli.arguments import COMMANDS

for name in megatron_pp.__all__:
    if name.endswith(("Config", "PlugIn", "Error")) or name in ("DataPhase", "RampStage", "TrainingStopped"):
        getattr(megatron_pp, name)
        assert "torch" not in sys.modules, f"{name} imported torch"

run("megatron_pp", "--help")
for name in COMMANDS:
    run("megatron_pp", name, "--help")
    run("megatron_pp", name, "--no-such-flag", status=2)
run("megatron_pp", "train", "tiny", "--plugins", status=2)
run("megatron_pp", "export", "run", "out", "--dtype=fp16", status=2)
run("megatron_pp", "report", "run")
run("megatron_pp", "report", "absent", status=1)
run("megatron_pp", "preprocess", "text.jsonl", "--tokenizer=bytes", "--output=tokens", "--workers=1")
run("megatron_pp", "preprocess", "chats.jsonl", "--tokenizer=bytes", "--output=chats", "--workers=1")
run("megatron_pp.launch.launcher", "--nproc-per-node=1", "report", "run")
"""

FIRST_USE = """
import gc, sys
import megatron_pp

assert set(megatron_pp.__all__) <= set(dir(megatron_pp)) and "torch" not in sys.modules
collections = []
gc.callbacks.append(lambda phase, _: phase == "start" and collections.append(phase))
from megatron_pp import Family

assert "torch" in sys.modules and gc.isenabled()
assert len(collections) < 5, f"the garbage collector ran {len(collections)} times while torch was imported"
assert {"llama", "gemma3_text", "gpt_oss"} <= set(Family.registered), Family.registered
"""


def test_commands_that_need_no_model_do_not_import_torch():
    Path("text.jsonl").write_text(json.dumps({"text": "Some text."}) + "\n")
    turns = [{"role": "user", "content": "Hello?"}, {"role": "assistant", "content": "Hello."}]
    Path("chats.jsonl").write_text(json.dumps({"messages": turns}) + "\n")
    start = {"began": 0, "last_seen": 60, "layout": "1 rank", "nodes": ["a"], "seconds": {}, "ending": "finished"}
    start["stretches"] = [{"after_step": 0, "last_step": 7, "seconds": 30}]
    Path("run").mkdir()
    Path("run/starts.json").write_text(json.dumps({"version": 1, "starts": [start]}))

    done = command("-c", WITHOUT_TORCH)

    assert done.returncode == 0, done.stderr[-2000:]
    assert done.stdout.count("from step 0 to 7") == 2  # once more from the launcher's rank
    assert Path("tokens.bin").exists() and Path("chats.bin").exists()


def test_the_first_use_of_a_name_imports_torch_with_the_collector_paused_and_registers_the_families():
    done = command("-c", FIRST_USE)
    assert done.returncode == 0, done.stderr


def test_python_finds_the_same_public_names_as_a_type_checker():
    declared = {}
    for node in ast.walk(ast.parse(Path(megatron_pp.__file__).read_text())):
        for alias in node.names if isinstance(node, ast.ImportFrom) else ():
            if alias.asname:
                declared[alias.asname] = getattr(importlib.import_module(node.module), alias.name)
    imported = {}
    exec("from megatron_pp import *", {}, imported)
    assert imported == declared and {"Experiment", "lm_trainer", "packed_model"} <= set(imported)


def test_a_misspelled_public_name_is_an_import_error():
    with pytest.raises(ImportError, match="Experimnet"):
        from megatron_pp import Experimnet  # noqa: F401
