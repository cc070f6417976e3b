"""Stored configs open although they hold keys and pins that have been removed."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import yaml

from megatron_pp import Experiment, KernelsConfig, MegatronPPModelConfig
from megatron_pp.autotune.pins import pins_of
from megatron_pp.checkpoint.manifest import Manifest
from megatron_pp.migrations import kernels
from megatron_pp.storage.store import Store
from megatron_pp.train.mirror.record import read_claim
from tests.helpers import ROOT, error_of

RELEASED_RUN = ROOT / "tests" / "released" / "160550d" / "text" / "run"


def from_yaml(folder, **sections):
    (folder / "config.yaml").write_text(yaml.safe_dump(sections))
    return Experiment.from_yaml(folder / "config.yaml")


def edit_manifest(checkpoint, model_cfg, optim_cfg):
    """Gives a stored checkpoint the settings that its release would have written, and a matching checksum."""
    path = Path(checkpoint, "manifest.json")
    content = json.loads(path.read_text())
    del content["sha256"]
    content["model_cfg"].update(model_cfg)
    content["extra"]["experiment"]["model_cfg"].update(model_cfg)
    content["extra"]["experiment"]["optim_cfg"].update(optim_cfg)
    digest = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    path.write_text(json.dumps(content | {"sha256": digest}))


@pytest.fixture
def checkpoint(tmp_path):
    return shutil.copytree(RELEASED_RUN / "checkpoints" / "step_1", tmp_path / "step_1")


@pytest.mark.parametrize(
    ("model_cfg", "optim_cfg", "expected"),
    [
        ({"norm_backend": "torch"}, {"backend": "torch"}, {}),
        ({"norm_backend": "apex"}, {"backend": "torch"}, {"norm": "apex"}),
        ({"norm_backend": "torch", "kernels": {"update": "auto"}}, {"backend": "apex"}, {"update": "apex"}),
        ({"kernels": {"loss": "eager"}}, {"backend": "apex"}, {"loss": "eager", "update": "apex"}),
        ({"norm_backend": "apex", "kernels": {"norm": "plain"}}, {}, {"norm": "plain"}),
        ({}, {"backend": "apex"}, {"update": "apex"}),
    ],
)
def test_a_stored_backend_becomes_a_pin(tmp_path, checkpoint, model_cfg, optim_cfg, expected):
    assert from_yaml(tmp_path, model_cfg=model_cfg, optim_cfg=optim_cfg).model_cfg.kernels == KernelsConfig(**expected)

    edit_manifest(checkpoint, model_cfg, optim_cfg)
    manifest = Manifest.read(checkpoint)
    assert manifest.saved_model_cfg().kernels.norm == expected.get("norm", "auto")
    assert from_yaml(tmp_path, **manifest.extra["experiment"]).model_cfg.kernels == KernelsConfig(**expected)
    assert "backend" not in manifest.extra["experiment"]["optim_cfg"]


def test_a_mirrors_config_gets_the_pins_too(tmp_path):
    stored = {"model_cfg": {"norm_backend": "apex"}, "optim_cfg": {"backend": "torch"}}
    claim = {"run_id": "a", "job_id": "b", "output_dir": "run", "experiment": stored, "version": 2}
    (tmp_path / "mirror.json").write_text(json.dumps(claim))
    found = read_claim(Store(str(tmp_path), "checkpoint_cfg.mirror"))
    assert found.experiment == {"model_cfg": {"kernels": {"norm": "apex"}}, "optim_cfg": {}}


def test_a_callers_own_extra_is_left_as_it_is(tmp_path):
    extra = {"experiment": {"optim_cfg": {"backend": "mine"}}}
    Manifest({}, 0, 0, 0, extra).write(tmp_path)
    assert Manifest.read(tmp_path).extra == extra


@pytest.mark.parametrize("model_cfg", [3, {"kernels": 3}])
def test_a_malformed_section_is_still_refused_by_its_name(tmp_path, model_cfg):
    message = error_of(lambda: from_yaml(tmp_path, model_cfg=model_cfg, optim_cfg={"backend": "apex"}))
    assert "model_cfg" in message and "not 3" in message


def test_a_stored_pin_of_a_removed_kernel_opens_as_unpinned(tmp_path, checkpoint, monkeypatch):
    pins = {"kernels": {"loss": "Gone", "attention": "gone", "norm": "plain"}}
    edit_manifest(checkpoint, pins, {})
    assert Manifest.read(checkpoint).saved_model_cfg().kernels.loss == "Gone"

    monkeypatch.setattr(kernels, "REMOVED_KERNELS", {("loss", "gone")})
    expected, manifest = KernelsConfig(attention="gone", norm="plain"), Manifest.read(checkpoint)
    assert manifest.saved_model_cfg().kernels == from_yaml(tmp_path, model_cfg=pins).model_cfg.kernels == expected
    assert manifest.extra["experiment"]["model_cfg"]["kernels"]["loss"] == "auto"


def test_a_typed_pin_of_a_removed_kernel_is_refused(monkeypatch):
    monkeypatch.setattr(kernels, "REMOVED_KERNELS", {("loss", "gone")})
    message = error_of(pins_of, MegatronPPModelConfig(kernels=KernelsConfig(loss="gone")), None)
    assert "model_cfg.kernels.loss=gone names a kernel that has been removed; drop the pin, or use auto" in message
