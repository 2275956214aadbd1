"""Makes the torchmetrics objects that an evaluation updates see the whole data set.

A trainer computes only some of the batches, and may compute one whose result is thrown away. So
each batch works on empty copies of the metrics' states, and what it did to a metric travels with
its predictions. Afterwards every trainer applies all batches to its own metrics, in order.

    evaluations the Run's part, which also warns
    search      finds the metrics that a loss function can reach, under the same names everywhere
    effect      what one batch did to one metric, and how that is applied
    gathering   intercepts the metrics during an evaluation

The last three import torchmetrics, so they are loaded only once the program has imported it.
"""
