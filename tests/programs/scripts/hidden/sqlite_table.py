"""Logs the losses to an SQLite table in memory, whose mean sets the next epoch's rate."""

import sqlite3

import common

model, optimizer, batches = common.setup()
db = sqlite3.connect(":memory:")
db.execute("create table log (loss real)")
for _ in range(common.EPOCHS):
    for batch in batches:
        db.execute("insert into log values (?)", [common.train_step(model, optimizer, batch)])
    optimizer.param_groups[0]["lr"] = db.execute("select avg(loss) / 10 from log").fetchone()[0]
db.close()
common.finish(model)
