"""Puts made-up secrets into every argument and config key, and looks for them in all that is shown or written.

A secret is a row of random marks with odd characters between them, so that a piece of it is found as well as the whole,
however it was cut, quoted or encoded.
"""

import argparse
import contextlib
import functools
import os
import random
import re
import tempfile
import traceback
from pathlib import Path

import pytest
import yaml

from megatron_pp import DataPhase, Experiment, LoRAConfig, MegatronPPError, PackedModel, cli, lm_trainer, load_recipe
from megatron_pp.config.schema.keys import walk
from tests.helpers import tiny_experiment, tiny_model
from tests.long import long_case

ODD = [*"@/:?#% '\",[]{}()=&\\$*;|<>+~!\t\n", "é", "密", "::", "://", ", ", ": ", " #", "${", "%2F", "?a=", "\udcff"]
SEEDS = [0, *map(long_case, range(1, 13))]
# These take the user's own text, and no path.
FREE_TEXT = re.compile(r"prompt|(data_cfg\.)?(text|prompt|response)_key")
QUICK = "train_iters=1", "num_layers=1", "global_batch_size=1", "micro_batch_size=1"
QUICK += "retry_minutes=0", "url_retry_minutes=0.01"


class LeakSearch:
    def __init__(self, seed, host, capfd, caplog):
        self.random_source, self._host, self._capfd, self._caplog = random.Random(seed), host, capfd, caplog
        self._marks, self.leaks = [], []

    def url(self, kind):
        random_source = self.random_source
        self._marks = [
            "".join(random_source.choices("ghjkmnpqrstvwxyz", k=8)) for _ in range(random_source.randint(1, 4))
        ]
        secret = "".join(mark + random_source.choice(ODD) for mark in self._marks)
        secret = secret + self._marks[0] if random_source.random() < 0.7 else random_source.choice(ODD) + secret
        if random_source.random() < 0.25:
            self._marks.append(str(random_source.randrange(10**11, 10**12)))
            secret = f"{self._marks[-1]}/{secret}"
        return {
            "web login": f"http://me:{secret}@{self._host}/tokens.npy",
            "S3 login": f"s3://AKIAMADEUP:{secret}@bucket/tokens.npy",
            "signature": f"http://{self._host}/tokens.npy?expires=1&signature={secret}",
        }[kind]

    def each_kind(self, action):
        """Runs `action(url)` in an empty folder, and notes where a part of the secret shows."""
        for kind in ("web login", "S3 login", "signature"):
            url, raised = self.url(kind), ""
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                self._caplog.clear()
                try:
                    action(url)
                except SystemExit:
                    pass
                except MegatronPPError as error:
                    raised = "".join(traceback.format_exception(error))
                shown = "".join([*self._capfd.readouterr(), self._caplog.text, raised])
                self._search(url, {"what was shown": shown.encode(errors="replace"), **files_under(Path(folder))})
                assert not list(Path(folder).glob("*:")), url

    def _search(self, url, outputs):
        for place, content in outputs.items():
            for mark in self._marks:
                if (at := content.lower().find(mark.encode())) >= 0:
                    self.leaks.append(f"{url!a} in {place!a}: {content[max(0, at - 150) : at + 50]}")
                    return


def files_under(folder):
    paths = [path for path in folder.rglob("*") if path.name != "typed_by_the_user.yaml"]
    return {str(path): os.fsencode(path) + content_of(path) for path in paths}


def content_of(path):
    """The cache of ranges from URLs is a sparse file of many gigabytes, which holds only tokens."""
    return path.read_bytes() if path.is_file() and path.stat().st_size < 1 << 24 else b""


@pytest.fixture
def search(seed, request, server, capfd, caplog, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "cache")  # in the folder that is searched
    search = LeakSearch(request.node.name, server.host, capfd, caplog)
    yield search
    assert not search.leaks, "\n".join(search.leaks)


def without_defaults(settings, defaults):
    """Returns the settings that differ. Hundreds of commands read the recipe, and a short one is quicker to parse."""
    if not (isinstance(settings, dict) and isinstance(defaults, dict)):
        return settings
    changed = {key: value for key, value in settings.items() if value != defaults.get(key)}
    return {key: without_defaults(value, defaults.get(key)) for key, value in changed.items()}


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory, dataset):
    folder = tmp_path_factory.mktemp("secrets")
    lm_trainer.train(tiny_experiment(dataset, folder / "run", *QUICK))
    settings, defaults = (
        yaml.safe_load(exp.to_yaml()) for exp in (tiny_experiment(dataset, "run", *QUICK), Experiment())
    )
    (folder / "recipe.yaml").write_text(yaml.safe_dump(without_defaults(settings, defaults)))
    (folder / "text.txt").write_text("some text")
    assert load_recipe(str(folder / "recipe.yaml")) == tiny_experiment(dataset, "run", *QUICK)
    return folder / "run"


def command_lines(run_dir):
    """A command that is missing here is still tried, with a word for each argument that it needs."""
    run, recipe, text = str(run_dir), str(run_dir.with_name("recipe.yaml")), str(run_dir.with_name("text.txt"))
    values = {"run_dir": run, "checkpoints": run, "recipe": recipe, "files": text, "tokenizer": "bytes"}
    values |= {"step": "1", "nodes": "1"}
    (commands,) = (action for action in cli.build_parser()._actions if action.nargs == argparse.PARSER)
    for name, parser in commands.choices.items():
        actions = [action for action in parser._actions if action.nargs != 0]
        needed = [action for action in actions if action.required and action.nargs not in ("*", argparse.REMAINDER)]
        yield name, actions, {action: values.get(action.dest, "out") for action in needed}


def call(command, values, *more):
    words = [[*action.option_strings[:1], value] for action, value in values.items()]
    cli.main([command, *(word for group in words for word in group), *more])


def text_keys():
    exp = Experiment()
    exp.data_cfg.phases = [DataPhase(start_step=2)]
    keys = [key for key in walk(exp) if re.search(r"\bstr\b", str(key.annotation))]
    return [key for key in keys if not FREE_TEXT.fullmatch(key.name)]


def shaped(key, url):
    """Returns a value for `key` that holds `url`, in a list beside another path."""
    if "dict" in str(key.annotation):
        return {"dev": [url]}
    return [url, "builtin:python"] if "list" in str(key.annotation) else url


def unquoted(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {unquoted(item)}" for name, item in value.items()) + "}"
    return f"[{','.join(value)}]" if isinstance(value, list) else value


@pytest.mark.parametrize("seed", SEEDS)
def test_no_argument_of_a_command_leaks(search, run_dir):
    tried = set()
    for command, actions, needed in command_lines(run_dir):
        for action in actions:
            if not FREE_TEXT.fullmatch(action.dest):
                search.each_kind(lambda url: call(command, needed | {action: url}))  # noqa: B023
                tried.add((command, action.dest))
        search.each_kind(functools.partial(call, command, needed, "--no-such-flag"))
    search.each_kind(lambda url: cli.main([url]))
    search.each_kind(lambda url: cli.main(["eval", str(run_dir), f"--data=dev={url}", "--output=scores.json"]))
    search.each_kind(lambda url: cli.main(["eval", str(run_dir), f"--data={url}", "--output=scores.json"]))
    search.each_kind(lambda url: cli.main(["train", "tiny", f"--plugins={url}"]))
    assert {("export", "out_dir"), ("eval", "data"), ("import", "source"), ("slurm", "log_dir")} <= tried


@pytest.mark.parametrize("seed", SEEDS)
def test_no_override_leaks(search, run_dir):
    lines = [
        (command, needed)
        for command, actions, needed in command_lines(run_dir)
        if any(action.dest in ("overrides", "arguments") for action in actions)
    ]
    (train,) = (functools.partial(call, *line) for line in lines if line[0] == "train")
    for key in text_keys():
        phases = ["phases=[{start_step: 2, seq_len: 8}]"] if ".phases." in key.name else []
        for command in (train, functools.partial(call, *search.random_source.choice(lines))):
            search.each_kind(lambda url: command(*phases, f"{key.name}={unquoted(shaped(key, url))}"))  # noqa: B023
    for command in [*(functools.partial(call, *line) for line in lines), lambda *more: train("--dry-run", *more)]:
        for form in ("paths=URL", "validation.dev=URL", "phases=[{start_step: 2, paths: [URL]}]", "no_such_key=URL"):
            search.each_kind(lambda url: command(form.replace("URL", url)))  # noqa: B023


@pytest.mark.parametrize("seed", SEEDS)
def test_a_url_in_a_key_of_any_other_type_does_not_leak(search):
    others = [key for key in walk(Experiment) if not re.search(r"\bstr\b", str(key.annotation))]
    for key in {str(key.annotation): key for key in others}.values():
        search.each_kind(lambda url: lm_trainer.main(Experiment(), [f"{key.name}={url}", "--dry-run"]))  # noqa: B023


def with_value(exp, name, value):
    *parents, leaf = name.split(".")
    exp.model_cfg.lora = LoRAConfig() if "lora" in parents else None
    exp.data_cfg.phases = [DataPhase(start_step=2)] if "phases" in parents else None
    section = exp
    for parent in parents:
        section = section[int(parent)] if parent.isdigit() else getattr(section, parent)
    setattr(section, leaf, value)
    return exp


@pytest.mark.parametrize("seed", SEEDS)
def test_no_key_of_a_recipe_leaks(search, dataset):
    def in_python(key, url):
        value = shaped(key, Path(url) if search.random_source.random() < 0.2 else url)
        lm_trainer.train(with_value(tiny_experiment(dataset, "run", *QUICK), key.name, value))

    def in_yaml(key, url):
        text = with_value(tiny_experiment(dataset, "run", *QUICK), key.name, "VALUE").to_yaml()
        value = shaped(key, url)
        quoted = yaml.safe_dump(value, default_style='"', default_flow_style=True, width=10_000).strip()
        written = quoted if "\n" in url or search.random_source.random() < 0.5 else unquoted(value)
        Path("typed_by_the_user.yaml").write_text(text.replace("VALUE", written), errors="surrogateescape")
        cli.main(["train", "typed_by_the_user.yaml"])

    for key in text_keys():
        search.each_kind(functools.partial(in_python, key))
        search.each_kind(functools.partial(in_yaml, key))


@pytest.mark.parametrize("seed", SEEDS)
def test_no_path_of_the_python_interface_leaks(search):
    model = PackedModel(tiny_model(lora=LoRAConfig(rank=2)))
    methods = [name for name, it in vars(PackedModel).items() if "path" in getattr(it, "__annotations__", {})]
    assert {"save_checkpoint", "load_checkpoint", "save_adapter", "load_adapter", "profile"} <= set(methods)

    def refuses(function, url):
        with pytest.raises(MegatronPPError, match="takes no URL"):
            function(Path(url))
        function(url)

    def from_pretrained(url):
        PackedModel(tiny_model(pretrained=url))

    for function in (*(getattr(model, name) for name in methods), Experiment.from_yaml, load_recipe):
        search.each_kind(functools.partial(refuses, function))
    search.each_kind(from_pretrained)
