import re

import pytest

from tests.helpers import ROOT


@pytest.mark.parametrize("page", ["loss.md", "data_source.md", "callbacks.md"])
def test_the_example_runs_and_its_assertions_hold(page):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "how-to" / page).read_text(), re.DOTALL)[1]
    assert "assert " in example
    exec(example, {})
