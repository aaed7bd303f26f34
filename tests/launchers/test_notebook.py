import os
import sys
import textwrap

from jupyter_client.manager import start_new_kernel

from tests.processes import ROOT

SET_UP = """
    import lightning, torch, rankwise
    (torch.ones(2**22) * 2).sum()  # OpenMP's threads now exist
    rows = torch.arange(8.0).reshape(8, 1)

    class Line(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.slope = torch.nn.Parameter(torch.zeros(1))

        def training_step(self, batch, index):
            print(f"stepping on rank {self.global_rank}\\n", end="")
            return (self.slope * batch - batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    model = Line()
"""
FIT = """
    trainer = rankwise.Trainer(devices=2, max_epochs=1, logger=False, enable_checkpointing=False)
    trainer.fit(model, torch.utils.data.DataLoader(rows, batch_size=4))
    print("slope", round(model.slope.item(), 4))
"""


def test_a_kernel_fits_twice_and_shows_the_ranks_output():
    env = os.environ | {"PYTHONPATH": str(ROOT), "IPYTHONDIR": os.getcwd(), "PATH": os.path.dirname(sys.executable)}
    manager, client = start_new_kernel(startup_timeout=120, env=env)

    def execute(cell):
        texts = []
        reply = client.execute_interactive(
            textwrap.dedent(cell), timeout=120, output_hook=lambda message: texts.append(message["content"].get("text"))
        )
        assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
        return "".join(filter(None, texts))

    try:
        execute(SET_UP)
        slope = 0.0
        for _ in range(2):
            slope += 0.01 * 2 * (1 - slope) * sum(row**2 for row in range(8)) / 8
            output = execute(FIT)
            assert f"slope {round(slope, 4)}" in output
            assert "stepping on rank 0" in output and "stepping on rank 1" in output
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
