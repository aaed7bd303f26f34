import hashlib
import os
import shutil
import sys

from tests.processes import ROOT, run, run_script

USER_SCRIPT = """
    import lightning
    import torch
    from torch.utils.data import DataLoader

    import rankwise
    from rankwise.testing import check_strategy


    class Line(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.slope = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, targets):
            return (self.slope - targets).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)


    if __name__ == "__main__":
        model = Line()
        trainer = rankwise.Trainer(strategy="skip_spikes", devices=2, launcher="spawn", max_epochs=1, barebones=True)
        trainer.fit(model, DataLoader(torch.tensor([1.0, 1.0, 1.0, 1e6, float("nan"), 1.0, 1.0, 1.0])))
        print(f"slope {model.slope.item():.4f}")
        check_strategy("skip_spikes")
"""


def test_installed_by_pip_it_is_found_by_name_skips_spikes_and_conforms(tmp_path):
    source = shutil.copytree(ROOT / "examples/plugin", tmp_path / "source")
    # It stands for every plugin that was written against the first release, so it must run as it was released.
    assert hashlib.sha256((source / "rankwise_skip_spikes.py").read_bytes()).hexdigest()[:16] == "0cdaa0fe112e30e0"
    run(sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path / "site", source)

    path = os.pathsep.join([str(tmp_path / "site"), str(ROOT)])
    output = run_script(USER_SCRIPT, env={"PYTHONPATH": path}, timeout=240).stdout

    assert output.count("Skipped an update") == 2
    assert "slope 0.3600" in output  # two good steps: 0.2, then 0.2 + 0.2 * 0.8
    assert "skip_spikes on 2 x cpu" in output
