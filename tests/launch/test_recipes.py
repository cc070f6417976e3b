import sys

import pytest

from megatron_pp import Experiment, cli
from megatron_pp.launch.recipes import builtin_recipes, load_recipe
from tests.helpers import ROOT, error_of, read_metrics, tiny_experiment

HEADER = "from megatron_pp import Experiment, TrainerConfig, lm_trainer\n"


def test_every_file_in_recipes_is_built_in_and_loads_from_anywhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert set(builtin_recipes()) == {path.stem for path in (ROOT / "recipes").glob("[!_]*.py")}
    assert all(isinstance(load_recipe(name), Experiment) for name in builtin_recipes())
    assert load_recipe("tiny_moe") == load_recipe(str(ROOT / "recipes" / "tiny_moe.py"))


def test_a_saved_config_is_a_recipe(tmp_path):
    (tmp_path / "config.yaml").write_text(load_recipe("tiny_moe_lora").to_yaml())
    assert load_recipe(str(tmp_path / "config.yaml")) == load_recipe("tiny_moe_lora")


def test_each_recipe_imports_its_own_neighbours(tmp_path):
    search_path = list(sys.path)
    for seed in (1, 2):
        folder = tmp_path / f"it's ${seed}"
        folder.mkdir()
        (folder / "neighbour.py").write_text(f"SEED = {seed}")
        (folder / "mine.py").write_text(
            f"{HEADER}import neighbour\n"
            "def experiment(): return Experiment(trainer_cfg=TrainerConfig(seed=neighbour.SEED))\n"
            "if __name__ == '__main__': raise SystemExit"
        )
        assert load_recipe(str(folder / "mine.py")).trainer_cfg.seed == seed
    assert sys.path == search_path


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "has no experiment()"),
        ("def experiment(): Experiment()", "returned NoneType; return an Experiment"),
        ("def experiment():\n    return len(1)", "mine.py, line 3: TypeError: "),
        ("def experiment(): return Experiment(lr=1)", "unknown key Experiment.lr; did you mean optim_cfg.lr?"),
        ("def experiment(:", "SyntaxError: invalid syntax (mine.py, line 2)"),
        ("lm_trainer.main(Experiment())", "line 2, trains on import"),
    ],
)
def test_a_faulty_recipe_is_reported_by_its_line(tmp_path, source, message):
    (tmp_path / "mine.py").write_text(HEADER + source)
    assert message in error_of(load_recipe, str(tmp_path / "mine.py"))


@pytest.mark.parametrize(
    ("name", "fault"), [("tinny", "does not exist"), (ROOT, "is a folder"), (ROOT / "README.md", "is not a .py")]
)
def test_what_is_no_recipe_is_answered_with_the_built_in_ones(name, fault):
    message = error_of(load_recipe, str(name))
    assert fault in message and "tiny_gpt_oss, tiny_moe, tiny_moe_lora" in message


def test_the_train_command_runs_a_main_block_with_its_callbacks_or_else_the_experiment(tmp_path, dataset, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "saved.yaml").write_text(tiny_experiment(dataset, "out", "trainer_cfg.output_dir=None").to_yaml())
    plain = f"{HEADER}def experiment(): return Experiment.from_yaml('saved.yaml')\n"
    (tmp_path / "plain.py").write_text(plain)
    (tmp_path / "hooked.py").write_text(
        f"{plain}import megatron_pp\n"
        "class Mark(megatron_pp.Callback):\n"
        "    def on_log(self, run, metrics): metrics['marked'] = 1\n"
        "if __name__ == '__main__': lm_trainer.main(experiment(), callbacks=[Mark()])"
    )
    for recipe in ("saved.yaml", "plain.py", "hooked.py"):
        cli.main(["train", recipe, "trainer_cfg.train_iters=1"])
    marked = {
        run.name.split("-")[0]: ["marked" in line for line in read_metrics(run)] for run in tmp_path.glob("runs/*")
    }
    assert marked == {"run": [False], "plain": [False], "hooked": [True]}
