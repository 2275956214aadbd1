"""A LightningModule with logged metrics, a scheduler and validation, under the ddp strategy."""

import os
import sys

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics.classification import MulticlassAccuracy


class Classifier(L.LightningModule):
    def __init__(self, width, lr):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            nn.Linear(10, width),
            nn.BatchNorm1d(width),
            nn.ReLU(),
            nn.Dropout(0.1),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, 3),
        )
        self.train_accuracy = MulticlassAccuracy(3)

    def training_step(self, batch, batch_idx):
        x, y = batch
        logits = self.net(x)
        loss = F.cross_entropy(logits, y)
        self.train_accuracy(logits, y)
        self.log("train_loss", loss, on_step=True, on_epoch=True, prog_bar=True, sync_dist=True)
        self.log("train_accuracy", self.train_accuracy, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        x, y = batch
        self.log("val_loss", F.cross_entropy(self.net(x), y), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.lr)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def main(out):
    L.seed_everything(9)
    inputs = torch.randn(336, 10)
    dataset = TensorDataset(inputs, (inputs @ torch.randn(10, 3)).argmax(1))
    train_set, val_set = random_split(dataset, [288, 48])
    model = Classifier(width=16, lr=1e-2)
    stopping = L.pytorch.callbacks.EarlyStopping("val_loss", patience=5)
    trainer = L.Trainer(
        accelerator="cpu",
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
        strategy="ddp",
        max_epochs=4,
        gradient_clip_val=1.0,
        callbacks=[stopping],
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model, DataLoader(train_set, 6, shuffle=True), DataLoader(val_set, 8))

    metrics = trainer.callback_metrics
    if trainer.is_global_zero:
        torch.save({**model.state_dict(), **metrics, "best_score": stopping.best_score}, out)


if __name__ == "__main__":
    main(sys.argv[1])
