"""Metrics of every kind, and one function that updates them all from a batch."""

import torch
import torchmetrics as tm
from torchmetrics import classification, image, regression, retrieval, text, wrappers

CLASSES = 300


class Median(tm.Metric):
    """Has a reduction of its own, by which states could not be merged."""

    def __init__(self):
        super().__init__()
        self.add_state("values", [], dist_reduce_fx=lambda parts: torch.cat(parts))

    def update(self, values):
        self.values.append(values[:, 0])

    def compute(self):
        return torch.cat(self.values).median()


class Smoothed(tm.Metric):
    """Depends on the order of its updates, and keeps a part outside its declared state."""

    def __init__(self):
        super().__init__()
        self.add_state("total", torch.zeros(()), dist_reduce_fx="sum")
        self.seen = {"sizes": []}

    def update(self, values):
        self.seen["sizes"].append(len(values))
        self.total += values.mean() / len(self.seen["sizes"])

    def compute(self):
        return self.total + sum(self.seen["sizes"])

    def reset(self):
        super().reset()
        self.seen = {"sizes": []}


def build():
    accuracy = classification.MulticlassAccuracy
    both = [accuracy(CLASSES), classification.MulticlassF1Score(CLASSES)]
    return {
        "classes": {
            "accuracy": accuracy(CLASSES, top_k=5),
            "auroc": classification.MulticlassAUROC(CLASSES, average="weighted"),
            "confusion": classification.MulticlassConfusionMatrix(CLASSES),
            "calibration": classification.MulticlassCalibrationError(CLASSES),
            "grouped": tm.MetricCollection([*both, classification.MulticlassCohenKappa(CLASSES)]),
            "classwise": wrappers.ClasswiseWrapper(accuracy(CLASSES, average=None)),
            "extremes": wrappers.MinMaxMetric(accuracy(CLASSES)),
            "running": wrappers.Running(accuracy(CLASSES), window=3),
            "composed": 2 * accuracy(CLASSES, top_k=9) + 1,
        },
        "pairs": {
            "squared": regression.MeanSquaredError(),
            "pearson": regression.PearsonCorrCoef(),
            "spearman": regression.SpearmanCorrCoef(),
            "r2": regression.R2Score(),
        },
        "values": {"mean": tm.MeanMetric(), "max": tm.MaxMetric(), "own": Smoothed()},
        "other": {
            "median": Median(),
            "perplexity": text.Perplexity(),
            "words": text.WordErrorRate(),
            "bleu": text.BLEUScore(n_gram=1),
            "psnr": image.PeakSignalNoiseRatio(data_range=4.0),
            "ranking": retrieval.RetrievalMRR(),
            "outputs": wrappers.MultioutputWrapper(regression.MeanAbsoluteError(), 2),
        },
    }


def every(zoo):
    return {name: metric for group in zoo.values() for name, metric in group.items()}


def update(zoo, logits, labels, method="update"):
    other, words = zoo["other"], " ".join(map(str, labels.tolist()))
    arguments = [(metric, (logits, labels)) for metric in zoo["classes"].values()]
    pair = (logits.flatten(), logits.flatten().sin())
    arguments += [(metric, pair) for metric in zoo["pairs"].values()]
    arguments += [(metric, (logits,)) for metric in (*zoo["values"].values(), other["median"])]
    arguments += [
        (other["perplexity"], (logits[None], labels[None])),
        (other["words"], ([words[::-1]], [words])),
        (other["bleu"], ([words[::-1]], [[words]])),
        (other["psnr"], (logits, logits.sin())),
        (other["ranking"], (logits[:, 0], labels % 2, labels % 5)),
        (other["outputs"], (logits[:, :2], logits[:, 2:4])),
    ]
    for metric, values in arguments:
        getattr(metric, method)(*values)


def make_data():
    """A batch of 32 has logits of 38 KB, and the last has 7 KB, so both forms are sent."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(CLASSES, (262,), generator=generator)
    inputs = torch.randn(262, CLASSES, generator=generator)
    return torch.utils.data.TensorDataset(inputs + 2 * torch.eye(CLASSES)[labels], labels)
