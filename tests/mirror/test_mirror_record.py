"""What a job makes of the mirror.json that it finds where its mirror should be."""

import pytest

from megatron_pp.errors import CheckpointError, ConfigError
from megatron_pp.storage.store import Store
from megatron_pp.train.mirror.record import read_claim


@pytest.mark.parametrize(
    ("content", "error", "message"),
    [
        ('{"version": 2, "run_id": "a", "void_after": null}', ConfigError, "is a run's own folder"),
        ('{"version": 3, "void_after": null}', CheckpointError, "has version 3, from a newer release"),
        ('{"version": 2, "run_id": "a"}', CheckpointError, "is damaged .*job_id"),
        ("[]", CheckpointError, "is damaged .*no JSON object"),
    ],
)
def test_a_file_that_is_no_claim_is_refused_with_its_cause(tmp_path, content, error, message):
    (tmp_path / "mirror.json").write_text(content)
    with pytest.raises(error, match=message):
        read_claim(Store(str(tmp_path), "checkpoint_cfg.mirror"))
