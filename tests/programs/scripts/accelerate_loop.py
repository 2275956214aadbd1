"""A plain loop over what Accelerator.prepare returns, with accumulation and a shuffled loader."""

import sys

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def main(out):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    set_seed(21)
    inputs = torch.randn(320, 10)
    labels = (inputs @ torch.randn(10, 4)).argmax(1)
    train_loader = DataLoader(TensorDataset(inputs[:282], labels[:282]), 3, shuffle=True)
    eval_loader = DataLoader(TensorDataset(inputs[282:], labels[282:]), 8)
    model = nn.Sequential(
        nn.Linear(10, 24),
        nn.LayerNorm(24),
        nn.GELU(),
        nn.Dropout(0.1),
        nn.Linear(24, 12),
        nn.GELU(),
        nn.Linear(12, 4),
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=180)
    model, optimizer, train_loader, eval_loader, scheduler = accelerator.prepare(
        model, optimizer, train_loader, eval_loader, scheduler
    )

    completed_steps, accuracies = 0, []
    for epoch in range(4):
        model.train()
        for x, y in train_loader:
            with accelerator.accumulate(model):
                accelerator.backward(F.cross_entropy(model(x), y))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                completed_steps += 1

        model.eval()
        hits = []
        for x, y in eval_loader:
            with torch.no_grad():
                hits.append(accelerator.gather_for_metrics((model(x).argmax(1) == y).float()))
        accuracies.append(torch.cat(hits).mean())
        accelerator.print(f"epoch {epoch}, step {completed_steps}: accuracy {accuracies[-1]:.3f}")

    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        result = dict(accelerator.unwrap_model(model).state_dict())
        result["accuracies"] = torch.stack(accuracies)
        result["completed_steps"] = torch.tensor(completed_steps)
        torch.save(result, out)
    accelerator.end_training()


if __name__ == "__main__":
    main(sys.argv[1])
