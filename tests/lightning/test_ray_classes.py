"""Ray's strategies, by their shape alone. tests/ray trains with the real ones."""

from lightning.pytorch.strategies import DeepSpeedStrategy

import rankwise


class RayDeepSpeedStrategy(DeepSpeedStrategy):
    __module__ = "ray.train.lightning._lightning_utils"

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)


def test_a_subclass_of_rays_that_hides_its_signature_is_translated():
    trainer = rankwise.Trainer(strategy=RayDeepSpeedStrategy(stage=3), accelerator="cpu", devices=2, logger=False)

    assert trainer.strategy.plan.distributed_type == "deepspeed"
