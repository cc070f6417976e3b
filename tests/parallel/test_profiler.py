import json
import re
from xml.etree import ElementTree

import pytest

from megatron_pp import ConfigError
from tests.helpers import PP2, curve, run, tiny_experiment

SHORT = PP2, "model_cfg.parallel.schedule=zbv", "trainer_cfg.train_iters=3", "trainer_cfg.global_batch_size=8"


def test_a_profiled_step_leaves_traces_and_a_timeline_and_changes_nothing(tmp_path, dataset, ranks):
    plain = run(tiny_experiment(dataset, tmp_path / "plain", *SHORT), ranks, 2)
    profiled = run(tiny_experiment(dataset, tmp_path / "run", *SHORT, "trainer_cfg.profile_steps=[2]"), ranks, 2)
    assert curve(profiled) == curve(plain) and not (tmp_path / "plain" / "profile").exists()
    (folder,) = (tmp_path / "run" / "profile").iterdir()
    assert folder.name == "step_2"
    names = {event.get("name") for event in json.loads((folder / "rank_1.json").read_text())["traceEvents"]}
    assert {"F stage 1", "I stage 2", "W stage 2", "aten::mm"} <= names

    picture = ElementTree.parse(folder / "timeline.svg").getroot()
    texts = [element.text or "" for element in picture.iter()]
    assert sum(text.startswith("forward, stage") for text in texts) == 4 * 4
    boxes = {box[0].text.rpartition(":")[0]: box.attrib for box in picture if len(box)}
    first, second = (boxes[f"forward, stage {stage}, micro-batch 0"] for stage in (0, 1))
    assert float(second["x"]) > float(first["x"]) + float(first["width"]) - 0.2  # pixels are rounded
    of_ranks = [float(found[1]) for text in texts if (found := re.fullmatch(r"rank \d, (\d+)% idle", text))]
    (overall,) = [float(found[1]) for text in texts if (found := re.fullmatch(r"step 2: .* s, (.*)% idle", text))]
    assert len(of_ranks) == 2 and 0 < overall == pytest.approx(sum(of_ranks) / 2, abs=1)


def test_a_step_that_never_comes_is_refused(tmp_path, dataset):
    with pytest.raises(ConfigError, match=r"profile_steps.*train_iters=10"):
        tiny_experiment(dataset, tmp_path, "trainer_cfg.profile_steps=[11]").resolved()
