"""The demo's fine-tuning on two GPUs."""

import pytest

from tests.examples.demo_runs import fine_tune_under_three_engines

pytestmark = pytest.mark.gpu


@pytest.mark.optional
@pytest.mark.cards(2)
@pytest.mark.engine("deepspeed")
@pytest.mark.engine("transformers")
@pytest.mark.timeout(900)
def test_a_pretrained_model_learns_resumes_under_other_engines_and_writes_text():
    output = fine_tune_under_three_engines("--devices", "2")

    assert output.count("2 x cuda") == 3
