"""Every command that takes overrides reads them as `train` does, and explains a flag that it does not know."""

import pytest

from megatron_pp import cli

COMMANDS = ["plan tiny", "slurm tiny --nodes=2", "eval run", "import source --output=out"]


@pytest.mark.parametrize("command", COMMANDS)
def test_overrides_may_have_dashes_and_keep_their_order(command):
    name, *rest = command.split()
    args = cli.parse([name, "--lr=1", rest[0], "lr=2", "--cp=2", *rest[1:], "--train-iters=5", "lr=1"])
    assert args.overrides == ["lr=1", "lr=2", "cp=2", "train-iters=5", "lr=1"]


def test_a_job_script_holds_an_override_that_was_typed_with_dashes(capsys):
    cli.main(["slurm", "tiny", "--nodes=2", "--pp=2", "--train-iters=5"])
    script = capsys.readouterr().out
    assert "pp=2" in script and "train-iters=5" in script


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("plan tiny --nodes 2", "give the GPUs of all nodes as --gpus"),
        ("plan tiny --nodes=2", "give the GPUs of all nodes as --gpus"),
        ("plan tiny --serach", "did you mean --search?"),
        ("plan tiny --tp 2", "write key=value with no spaces"),
        ("plan tiny --dp=2", "data parallelism takes the ranks"),
        ("slurm tiny --nodes=1 --gres gpu:8", "--gpus-per-node"),
        ("slurm tiny --nodes=1 --qos=high", "--sbatch=OPTION"),
        ("slurm tiny --nodes=1 --hold", "--sbatch=OPTION"),
    ],
)
def test_an_unknown_flag_gets_advice(arguments, advice, capsys):
    with pytest.raises(SystemExit):
        cli.main(arguments.split())
    assert advice in capsys.readouterr().err.partition("error:")[2]


@pytest.mark.parametrize("command", ["train tiny --dry-run", "plan tiny vocab_size=256", "slurm tiny --nodes=1"])
def test_a_deprecated_key_is_one_warning_line(command, capsys, recwarn):
    cli.main([*command.split(), "use_default_compile_configs=true"])
    lines = [line for line in capsys.readouterr().err.splitlines() if "deprecated" in line]
    assert lines == ["warning: model_cfg.use_default_compile_configs is deprecated; use default_compile_level=3"]
    assert not [warning for warning in recwarn if "model_cfg" in str(warning.message)]
