import pytest

from tests.helpers import command
from tests.jobs import quick_experiment

COUNTING = """
import sys
from torch._dynamo.utils import counters
from megatron_pp import Experiment, lm_trainer
lm_trainer.main(Experiment.from_yaml(sys.argv[1]), sys.argv[2:])
print(counters["aot_autograd"]["autograd_cache_hit"], counters["aot_autograd"]["autograd_cache_miss"])
"""


@pytest.mark.long
def test_a_restart_on_a_node_with_an_empty_cache_reuses_every_graph(tmp_path, dataset):
    exp = quick_experiment(dataset, tmp_path / "run", "compile=true", "eval_interval=0", "train_iters=3")
    (tmp_path / "recipe.yaml").write_text(exp.to_yaml())

    def hits_and_misses(last_step):
        caches = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / f"node{last_step}"), "XDG_CACHE_HOME": str(tmp_path)}
        done = command("-c", COUNTING, tmp_path / "recipe.yaml", f"exit_at_iter={last_step}", **caches)
        assert done.returncode == 0, done.stderr
        return tuple(map(int, done.stdout.splitlines()[-1].split()))

    (_, compiled), again = hits_and_misses(1), hits_and_misses(3)
    assert compiled and again == (compiled, 0)
    assert not list(tmp_path.glob("megatron_pp/graphs/*")), "a finished run needs none"
