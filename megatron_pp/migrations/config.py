"""Brings a stored config up to date, whether it comes from config.yaml, a checkpoint or a mirror.

Users edit config.yaml, so any part of it may be malformed. Such a part is returned as it is, and the schema refuses it.
"""

from typing import Any

from megatron_pp.migrations.kernels import without_removed_pins


def upgrade_experiment(experiment: dict[Any, Any]) -> dict[str, Any]:
    """Returns a stored `Experiment` in today's keys. `optim_cfg.backend` becomes `model_cfg.kernels.update`."""
    experiment = dict(experiment)
    model_cfg = experiment.get("model_cfg", {})
    optim_cfg = experiment.get("optim_cfg")
    if not isinstance(model_cfg, dict):
        return experiment
    if isinstance(optim_cfg, dict) and "backend" in optim_cfg:
        experiment["optim_cfg"] = {key: value for key, value in optim_cfg.items() if key != "backend"}
        model_cfg = _with_backend_as_pin(model_cfg, "update", optim_cfg["backend"])
    if model_cfg:
        experiment["model_cfg"] = upgrade_model_cfg(model_cfg)
    return experiment


def upgrade_model_cfg(model_cfg: dict[str, Any]) -> dict[str, Any]:
    """Returns a stored `model_cfg` in today's keys. `norm_backend` becomes `kernels.norm`."""
    model_cfg = dict(model_cfg)
    if isinstance(model_cfg.get("kernels"), dict):
        model_cfg["kernels"] = without_removed_pins(model_cfg["kernels"])
    backend = model_cfg.pop("norm_backend", None)
    return _with_backend_as_pin(model_cfg, "norm", backend)


def _with_backend_as_pin(model_cfg: dict[str, Any], operation: str, backend: object) -> dict[str, Any]:
    """Pins the kernel that a backend key asked for, unless the operation has a pin. The default, torch, pinned none."""
    kernels = model_cfg.get("kernels", {})
    if backend is None or str(backend).lower() == "torch" or not isinstance(kernels, dict):
        return model_cfg
    if str(kernels.get(operation, "auto")).lower() != "auto":
        return model_cfg
    return model_cfg | {"kernels": kernels | {operation: backend}}
