import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import pytest
import yaml

from megatron_pp import Experiment
from megatron_pp.config.layers import MixerPlugIn, MLPPlugIn
from megatron_pp.config.overrides.apply import apply_overrides
from megatron_pp.config.overrides.short_keys import full_key
from megatron_pp.config.schema.keys import checked, walk
from megatron_pp.config.schema.plugins import PlugIn, require_plug_ins
from tests.helpers import error_of


@dataclass(frozen=True)
class Gate:
    width: int
    slope: float = 1.0
    then: "Gate | None" = None


class Unchanged:
    def build(self, cfg, layer):
        return None


@dataclass
class Rich(Unchanged, MixerPlugIn, tag="rich"):
    taps: int = 4
    lr: float = 0.5
    num_layers: int = 1
    causal: bool = True
    label: str = ""
    act: Literal["GELU", "silu"] = "silu"
    window: int | None = None
    note: str | None = "x"
    widths: list[int] = field(default_factory=list)
    pair: tuple[int, str] = (1, "a")
    scales: tuple[float, ...] = ()
    grid: list[list[int]] = field(default_factory=list)
    by_name: dict[str, float] = field(default_factory=dict)
    anything: Any = None
    gate: Gate | None = None

    def __post_init__(self):
        if self.taps == 13:
            raise ValueError("13 is unlucky")
        self.reach = self.taps - 1


@dataclass
class Sized(Unchanged, MixerPlugIn, tag="sized"):
    size: int
    depth: int = 2


@dataclass
class Narrow(Unchanged, MLPPlugIn, tag="narrow"):
    taps: int = 1


@dataclass
class Hook(PlugIn):
    def build(self):
        raise NotImplementedError


@dataclass
class Beep(Hook, tag="beep"):
    every: int = 1

    def build(self):
        return self.every


@dataclass
class Quiet(Hook, tag="quiet"):
    def build(self):
        return 0


@dataclass
class Hooked:
    hooks: list[Hook] = field(default_factory=list)


def with_mixer(mixer, *overrides):
    exp = Experiment()
    exp.model_cfg.mixer = mixer
    return checked(Experiment, apply_overrides(exp, overrides))


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["model_cfg.mixer.taps=3"], Rich(taps=3)),
        (["--Taps=3", "mixer.lr=2", "causal=no"], Rich(taps=3, lr=2.0, causal=False)),
        (["mixer=rich"], Rich(taps=7)),
        (["mixer={window: 2}"], Rich(taps=7, window=2)),
        (["mixer=None"], None),
        (["mixer=off", "mixer=rich"], Rich()),
        (["mixer=sized", "size=3"], Sized(3)),
        (["mixer={tag: sized, size: 3}", "mixer.depth=1"], Sized(3, 1)),
        (["label=007", "act=gelu", "note=None"], Rich(taps=7, label="007", act="GELU", note=None)),
        (
            ["widths=[1,2]", "pair=(2,07)", "scales=1,.5"],
            Rich(taps=7, widths=[1, 2], pair=(2, "07"), scales=(1, 0.5)),
        ),
        (["grid=[[1,2],[3]]", "by_name={a: 1}"], Rich(taps=7, grid=[[1, 2], [3]], by_name={"a": 1.0})),
        (
            ["gate.slope=2", "gate.width=3", "anything=[1, a]"],
            Rich(taps=7, gate=Gate(3, 2.0), anything=[1, "a"]),
        ),
    ],
)
def test_overrides_choose_a_plug_in_and_set_its_fields(overrides, expected):
    found = with_mixer(Rich(taps=7), *overrides).model_cfg.mixer
    assert found == expected and getattr(found, "reach", None) == getattr(expected, "reach", None)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["hooks.1.every=3"], [Quiet(), Beep(3)]),
        (["every=3"], [Quiet(), Beep(3)]),
        (["hooks=[beep,quiet,beep]"], [Beep(5), Quiet(), Beep(1)]),
        (["hooks=[{tag: beep, every: 2}, quiet]"], [Beep(2), Quiet()]),
        (["hooks.0=beep"], [Beep(1), Beep(5)]),
        (["hooks=[]"], []),
    ],
)
def test_overrides_reach_plug_ins_in_a_list(overrides, expected):
    config = apply_overrides(Hooked([Quiet(), Beep(5)]), overrides)
    assert config.hooks == expected and checked(Hooked, json.loads(json.dumps(asdict(config)))) == config


def test_a_field_that_ends_as_one_of_our_keys_makes_that_ending_ambiguous():
    exp = with_mixer(Rich())
    assert "write model_cfg.mixer.lr or optim_cfg.lr" in error_of(apply_overrides, exp, ["lr=1"])
    assert full_key(exp, "optim_cfg.lr=1") == "optim_cfg.lr"
    assert not [key.name for root in (Experiment, exp) for key in walk(root) if key.name.endswith(".tag")]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("mixer.tap=3", "unknown key mixer.tap; did you mean model_cfg.mixer.taps?"),
        ("mixer={'tap':3}", "did you mean model_cfg.mixer.taps?"),
        ("mixer=ric", "model_cfg.mixer needs the MixerPlugIn 'ric', which no loaded file defines (loaded: "),
        ("mixer=narrow", "the loaded 'narrow' is a MLPPlugIn"),
        ("mixer.tag=sized", "as in model_cfg.mixer=TAG"),
        ("mlp.taps=1", "as in model_cfg.mlp=TAG"),
        ("mlp=on", "model_cfg.mlp does not say which plug-in it is"),
        ("mlp=narrow taps=2", "write model_cfg.mixer.taps or model_cfg.mlp.taps"),
        ("mixer=sized", "model_cfg.mixer.size is not set"),
        ("gate.slope=2", "model_cfg.mixer.gate.width is not set"),
        ("taps=many", "model_cfg.mixer.taps must be an integer"),
        ("taps=13", "model_cfg.mixer: Rich refuses its values: ValueError: 13 is unlucky"),
        ("pair=[1]", "must have 2 items"),
        ("by_name=3", "must map names to values"),
    ],
)
def test_a_bad_override_of_a_plug_in_names_its_key(overrides, message):
    assert message in error_of(with_mixer, Rich(), *overrides.split())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("hooks.1.every=2", "by its place in hooks (0 is quiet)"),
        ("hooks.0.every=2", "hooks.0 has no fields"),
        ("hooks=[quiet,bep]", "hooks.1 needs the Hook 'bep'"),
        ("hooks.0=None", "hooks.0 does not say which plug-in it is"),
    ],
)
def test_a_bad_override_of_a_list_names_its_place(override, message):
    assert message in error_of(apply_overrides, Hooked([Quiet()]), [override])


def test_a_faulty_class_is_explained():
    @dataclass
    class Untagged(Rich):
        pass

    @dataclass
    class Unbuilt(MixerPlugIn, tag="unbuilt"):
        pass

    class Undecorated(Unchanged, MixerPlugIn, tag="undecorated"):
        size: int = 1

    @dataclass
    class Misbuilt(MixerPlugIn, tag="misbuilt"):
        def build(self, cfg):
            return None

    mistyped = Rich()
    mistyped.tapps = 3
    for mixer, message in [
        (Untagged(), "Untagged has no tag"),
        (Unbuilt(), "Unbuilt has no build(); define build(self, cfg, layer)"),
        (Misbuilt(), "Misbuilt.build takes other arguments"),
        (Undecorated(), "put @dataclass above it"),
        (MixerPlugIn(), "subclass it"),
        (Narrow(), "must be a MixerPlugIn, not the MLPPlugIn Narrow"),
        (Rich, "as in Rich()"),
        (mistyped, "did you mean model_cfg.mixer.taps?"),
        (Rich(anything=object()), "config.yaml cannot store"),
    ]:
        assert message in (error := error_of(with_mixer, mixer)) and "model_cfg.mixer" in error
    assert "put @dataclass above it" in error_of(Undecorated, 2)
    assert "both have the tag 'rich'" in error_of(lambda: type("Other", (MixerPlugIn,), {}, tag="rich"))


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (Path, Path("a"), "declared as Path, which config.yaml cannot store; declare it as str"),
        (int | str, 1, "declared as int | str"),
        (dict[int, int], {1: 2}, "declared as dict[int, int]"),
        (Callable[[int], int] | None, abs, "cannot store"),
        ("Nowhere", 1, "cannot read the type of Odd.value"),
    ],
)
def test_a_type_that_cannot_be_stored_is_refused(annotation, value, message):
    odd = dataclass(type("Odd", (Unchanged, MixerPlugIn), {"__annotations__": {"value": annotation}}, tag="odd"))
    assert message in error_of(with_mixer, odd(value))
    assert "value" in error_of(with_mixer, odd(value), "mixer.value=1")


FULL = Rich(
    label="none",
    note="${x}",
    act="GELU",
    pair=(2, "${y}"),
    scales=(1e-9,),
    grid=[[1], []],
    by_name={"a b": 1.0},
    anything={"k": [1, "1e3", None, ""]},
    gate=Gate(1, then=Gate(2)),
)


def test_a_plug_in_is_saved_as_its_tag_and_fields(tmp_path):
    exp, path = with_mixer(FULL), tmp_path / "config.yaml"
    path.write_text(exp.to_yaml())
    assert Experiment.from_yaml(path).model_cfg.mixer == FULL
    assert checked(Experiment, json.loads(json.dumps(asdict(exp)))).model_cfg.mixer == FULL
    assert yaml.safe_load(with_mixer(Sized(3)).to_yaml())["model_cfg"]["mixer"] == {
        "tag": "sized",
        "size": 3,
        "depth": 2,
    }
    path.write_text("model_cfg: {mixer: {tag: rich, note: None}, mlp: narrow}")
    cfg = Experiment.from_yaml(path).model_cfg
    assert (cfg.mixer, cfg.mlp) == (Rich(note=None), Narrow())


def test_an_unknown_tag_keeps_its_values_and_is_refused_only_where_it_is_needed(tmp_path):
    stored = json.loads(json.dumps(asdict(with_mixer(FULL))))
    stored["model_cfg"]["mixer"]["tag"] = "later"
    exp, path = checked(Experiment, stored), tmp_path / "config.yaml"
    path.write_text(exp.to_yaml())
    assert asdict(exp) == stored and Experiment.from_yaml(path) == exp
    require_plug_ins(exp.optim_cfg, "optim_cfg")
    for message in (
        error_of(exp.resolved),
        error_of(require_plug_ins, exp.model_cfg, "model_cfg"),
        error_of(exp.model_cfg.mixer.build, exp.model_cfg, 0),
    ):
        assert "model_cfg.mixer needs the MixerPlugIn 'later'" in message and "--plugins FILE" in message
    assert apply_overrides(exp, ["mixer=None"]).resolved().model_cfg.mixer is None

    @dataclass
    class Later(Rich, tag="later"):
        pass

    assert exp.resolved().model_cfg.mixer.gate == FULL.gate


@pytest.mark.parametrize("name", ["a b", "__class__", "build", "class", 3])
def test_a_stored_field_name_is_never_run_as_code(name):
    assert "cannot be a field" in error_of(checked, Hooked, {"hooks": [{"tag": "gone", name: 1}]})
