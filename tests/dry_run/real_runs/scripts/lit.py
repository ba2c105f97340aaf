"""A Lightning model, with validation, logging and a checkpoint of its best epoch."""

import lightning
import torch
from torch import nn


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(256, 2048), nn.ReLU(), nn.Dropout(), nn.Linear(2048, 10))

    def training_step(self, batch, _):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, _):
        self.log("accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


rows = torch.utils.data.TensorDataset(torch.randn(2048, 256), torch.randint(10, (2048,)))
loader = torch.utils.data.DataLoader(rows, 512, num_workers=2, pin_memory=True)
best = lightning.pytorch.callbacks.ModelCheckpoint(monitor="accuracy", mode="max")
trainer = lightning.Trainer(
    max_epochs=2, callbacks=best, precision="16-mixed", gradient_clip_val=1, log_every_n_steps=1
)
trainer.fit(Classifier(), loader, loader)
print("trained")
