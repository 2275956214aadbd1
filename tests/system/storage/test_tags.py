"""A tag stands for the model as it was when the program gave it."""

import torch
from harness import scripts
from harness.cli import lockstep
from safetensors.torch import load_file

# Each epoch saves the weights doubled and negated, as it might an EMA, and puts the real back.
SCRIPT = """
run = start(shuffle=False, num_workers=0)
for epoch in run.epochs(2):
    for step in epoch.steps(loss):
        optimizer.step()
    run.save("same")
    for factor, tag in ((2, "doubled"), (-1, "negated")):
        model.weight.data *= factor
        run.save(f"{tag}{epoch.number}")
        model.weight.data /= factor
    if epoch.number == 0 and run.is_leader and first_to("killed"):
        die()
"""


def test_export_has_the_model_of_the_call_and_training_goes_on_from_the_real_one(tmp_path):
    (tmp_path / "train.py").write_text(scripts.PRELUDE + SCRIPT)
    events = scripts.run(tmp_path, 2, "train.py")

    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4)
    optimizer, data = torch.optim.SGD(model.parameters(), 0.1), torch.randn(24, 4)
    for epoch in range(2):
        for batch in data.split(6):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        doubled, negated = tmp_path / f"{epoch}.pt", tmp_path / f"{epoch}.safetensors"
        lockstep("export", tmp_path / "out", doubled, "--tag", f"doubled{epoch}")
        lockstep("export", tmp_path / "out", negated, "--tag", f"negated{epoch}")
        torch.testing.assert_close(torch.load(doubled)["weight"], 2 * model.weight)
        torch.testing.assert_close(load_file(negated)["weight"], -model.weight)
    final = events.finished["checkpoint"]
    torch.testing.assert_close(load_file(f"{final}/model.safetensors")["weight"], model.weight)
    assert not list(tmp_path.glob("out/*/*same*"))
