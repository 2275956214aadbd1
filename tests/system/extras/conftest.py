"""These tests need the optional libraries, which `./dev extras` installs."""

import importlib.util
import os

if not importlib.util.find_spec("transformers"):
    collect_ignore_glob = ["test_*.py"]

# The libraries read these as they are imported, and then report nothing to their makers.
os.environ |= {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
    "WANDB_X_DISABLE_STATS": "true",
}
