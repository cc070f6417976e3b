"""Checks that vLLM and SGLang, from their own wheels, give the logits of our exports and adapters. It needs no GPU.

benchmarks/check_servers_setup.sh
python benchmarks/check_servers.py
python benchmarks/check_servers.py 'gpt_oss/*' --keep outputs

It trains tiny models for one step and exports them: from scratch, with one setting changed at a time, and from a base.
Each server then reads the config, builds its own model class, loads the weights and any adapter, and runs one sequence
in fp32. Its compiled kernels are replaced by plain PyTorch. The check fails if a server's logits differ from ours
although `serving_faults` does not name that server, and also if they agree although it does.
"""

import argparse
import contextlib
import copy
import fnmatch
import io
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from harness.short import parse_with_short_form
from safetensors.torch import load_file, save_file
from servers.cases import BASES, FAMILIES, SIZES, VOCAB, adapter_targets, variants_of

from megatron_pp import Experiment, MegatronPPModelConfig, OptimConfig, PackedModel, cli
from megatron_pp.config.overrides.apply import apply_overrides
from megatron_pp.errors import ConfigError
from megatron_pp.experiment.model import resolve_model
from megatron_pp.families.registry import config_for
from megatron_pp.families.serving import serving_faults

SERVERS = {"vllm": "vLLM", "sglang": "SGLang"}
TOLERANCE = 1e-3
"""Logits agree to about 1e-5, except that SGLang rounds gpt-oss's sinks to bf16."""
IDS = torch.randint(3, VOCAB, (1, 24), generator=torch.Generator().manual_seed(0))
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "TRITON_INTERPRET": "1",  # SGLang's Triton kernels then run as NumPy
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_MLA_DISABLE": "1",  # latent attention then takes vLLM's plain path, which has no kernels of its own
}


class Job(NamedTuple):
    """What the servers load, and what they should make of it."""

    model: str
    expected: str
    """A file with token ids and our logits for them."""
    adapter: str | None = None
    servers: Sequence[str] = tuple(SERVERS)
    faults: Sequence[str] = ()


def model_config(*settings: str) -> MegatronPPModelConfig:
    overrides = [f"model_cfg.{setting}" for setting in ("params_dtype=float32", "compile=None", *settings)]
    return apply_overrides(Experiment(), overrides).model_cfg


def train(cfg: MegatronPPModelConfig, folder: Path) -> PackedModel:
    """Takes one long step, so that no norm, bias or adapter keeps the value that it starts with."""
    model = PackedModel(cfg, OptimConfig(lr=0.05))
    model.forward_backward([IDS])
    model.optimizer_step()
    folder.mkdir(parents=True)
    save_file({"ids": IDS[0], "logits": model.forward([IDS])[0][0].contiguous()}, folder / "expected.safetensors")
    return model


def export(cfg: MegatronPPModelConfig, folder: Path, *flags: str) -> Job:
    model = train(cfg, folder)
    model.save_checkpoint(folder / "run")
    model.wait_for_save()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as said:
        try:
            cli.main(["export", str(folder / "run"), str(folder / "model"), *flags])
        except SystemExit:
            raise RuntimeError(f"{folder} was not exported: {said.getvalue()}") from None
    return Job(str(folder / "model"), str(folder / "expected.safetensors"))


def from_scratch(family: str, changes: Sequence[str], folder: Path) -> Job | None:
    """Returns None if the family cannot have the changes, or has them already."""
    usual = (*SIZES, f"family={family}", *FAMILIES[family])
    if not changes:
        return export(model_config(*usual), folder)
    try:
        cfg = resolve_model(model_config(*usual, *changes))
        config_for(cfg)
    except ConfigError:
        return None
    if cfg.architecture() == resolve_model(model_config(*usual)).architecture():
        return None
    faults = serving_faults(cfg)
    return export(cfg, folder, *(["--allow-wrong-serving"] if faults else []))._replace(faults=faults)


def write_base(name: str, folder: Path) -> Path:
    """Writes a folder beside `folder` as a publisher would, with the fields and names that transformers drops."""
    base = folder.with_name("base")
    if not base.exists():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(name, **copy.deepcopy(BASES[name]))
        is_multimodal = "vision_config" in BASES[name]
        kind = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
        model = kind.from_config(config)
        model.save_pretrained(base)
        stated = {"model_type": name, "architectures": [type(model).__name__], "dtype": "float32"} | BASES[name]
        (base / "config.json").write_text(json.dumps(stated))
        weights = load_file(base / "model.safetensors")
        renamed = {key.replace("vision_tower.", "vision_tower.vision_model."): each for key, each in weights.items()}
        save_file(renamed, base / "model.safetensors", {"format": "pt"})
    return base


def from_base(name: str, flags: Sequence[str], folder: Path) -> Job:
    return export(model_config(f"pretrained={write_base(name, folder)}"), folder, *flags)


def adapter_for(name: str, server: str, targets: str, folder: Path) -> Job | None:
    """Returns None if training refuses these targets for that server."""
    base = write_base(name, folder)
    lora = "lora.rank=8", "lora.alpha=12", f"lora.save_format={server}", f"lora.target_modules={targets}"
    try:
        model = train(model_config(f"pretrained={base}", *lora), folder)
    except ConfigError as error:
        print(f"refused {name}/{folder.name}: {error}")
        return None
    model.save_adapter(folder / "adapter")
    return Job(str(base), str(folder / "expected.safetensors"), str(folder / "adapter"), [server])


def cases() -> Iterator[tuple[str, Callable[[Path], Job | None]]]:
    for family in FAMILIES:
        for variant, changes in ({"default": ()} | variants_of(family)).items():
            yield f"{family}/{variant}", partial(from_scratch, family, changes)
    for name, fields in BASES.items():
        yield f"{name}/from_base", partial(from_base, name, ())
        if "vision_config" in fields:
            yield f"{name}/from_base_text_only", partial(from_base, name, ["--text-only"])
        for server in SERVERS:
            for label, targets in adapter_targets(name).items():
                yield f"{name}/adapter_{server}_{label}", partial(adapter_for, name, server, targets)


def run_servers(jobs: dict[str, Job], environments: Path, root: Path) -> dict[str, dict[str, dict]]:
    """Returns each server's outcome for each of its jobs. The two run side by side."""
    workers = {}
    for server in SERVERS:
        own = {name: job._asdict() for name, job in jobs.items() if server in job.servers}
        (root / f"{server}_jobs.json").write_text(json.dumps(own))
        script = Path(__file__).parent / "servers" / f"{server}_worker.py"
        command = [environments / server / "bin/python", script, f"{server}_jobs.json", f"{server}_outcomes.json"]
        variables = os.environ | ENVIRONMENT | {"XDG_CACHE_HOME": str(environments / "cache"), "TMPDIR": str(root)}
        with (root / f"{server}.log").open("w") as log:
            workers[server] = subprocess.Popen(command, cwd=root, env=variables, stdout=log, stderr=log)
    for server in [server for server, worker in workers.items() if worker.wait()]:
        sys.exit(f"{SERVERS[server]} did not start or crashed:\n{(root / f'{server}.log').read_text()[-2000:]}")
    return {server: json.loads((root / f"{server}_outcomes.json").read_text()) for server in SERVERS}


def report(jobs: dict[str, Job], outcomes: dict[str, dict[str, dict]]) -> int:
    """Prints a line for each job and server, and returns the number of failures."""
    results = []
    for name, job in jobs.items():
        for server in job.servers:
            outcome = outcomes[server][name]
            is_right = outcome.get("gap", torch.inf) < TOLERANCE
            is_declared = any(SERVERS[server] in fault for fault in job.faults)
            results.append("FAILED" if is_right == is_declared else "right" if is_right else "declared")
            found = outcome.get("error") or f"logits differ by {outcome['gap']:.0e}"
            print(f"{results[-1]:8} {SERVERS[server]:6} {name}: {found}")
    print(", ".join(f"{results.count(result)} {result}" for result in ("right", "declared", "FAILED")))
    return results.count("FAILED")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=["*"], help="patterns such as 'qwen3/*' or '*/adapter_*'")
    environments = Path("~/.cache/megatron_pp/servers").expanduser()
    parser.add_argument("--environments", type=Path, default=environments, help="as made by check_servers_setup.sh")
    parser.add_argument("--keep", type=Path, help="a new folder in which to keep the exports and the servers' logs")
    args = parse_with_short_form(parser, cases=["*/default", "*/from_base*"])
    if not all((args.environments / server / "bin/python").exists() for server in SERVERS):
        parser.error(
            f"{args.environments} lacks the servers; run benchmarks/check_servers_setup.sh {args.environments}"
        )
    if args.keep and args.keep.exists():
        parser.error(f"{args.keep} exists already")
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        root = (args.keep or Path(scratch)).absolute()
        chosen = ((name, make) for name, make in cases() if any(fnmatch.fnmatch(name, each) for each in args.cases))
        jobs = {name: job for name, make in chosen if (job := make(root / name))}
        if not jobs:
            parser.error(f"no case matches {' '.join(args.cases)}")
        sys.exit(report(jobs, run_servers(jobs, args.environments.absolute(), root)) > 0)


if __name__ == "__main__":
    main()
