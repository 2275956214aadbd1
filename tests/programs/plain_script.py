"""A script for torchrun that needs no torch, and so starts at once.

Rank 0 listens on MASTER_PORT, as init_process_group() would. Each process writes its environment
and arguments to start-N-rank-R.json. It runs until the file finish exists, or fail-N-R, or until a
peer's connection breaks.
"""

import contextlib
import json
import os
import select
import socket
import sys
import time
from pathlib import Path

rank, start = int(os.environ["RANK"]), os.environ["TORCHELASTIC_RESTART_COUNT"]
master = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
peers = []
if rank == 0:
    server = socket.create_server(master)
    peers = [server.accept()[0] for _ in range(int(os.environ["WORLD_SIZE"]) - 1)]
while rank > 0 and not peers:
    with contextlib.suppress(ConnectionRefusedError):
        peers.append(socket.create_connection(master))
    time.sleep(0.01)
Path(f"{start}-{rank}").write_text(json.dumps({**os.environ, "arguments": sys.argv[1:]}))
Path(f"{start}-{rank}").rename(f"start-{start}-rank-{rank}.json")

while True:
    broken = select.select(peers, [], [], 0.01)[0]
    if Path("finish").exists():
        break
    if Path(f"fail-{start}-{rank}").exists():
        raise ValueError("as asked")
    if broken:
        raise RuntimeError("Connection closed by peer")
