"""Experiment trackers for `Run(trackers=[...])`.

Making one of these only notes its settings. The job's leader opens the tracker, in a process of its
own, and the next leader continues the same run. Each tracker gets every step at least once.
"""

import collections
import importlib.util
import io
import os
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from . import _extras
from ._tracking.writer import Row, Writer

__all__ = ["MLflow", "TensorBoard", "WandB"]


def _require(module: str, library: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise ModuleNotFoundError(f"this tracker needs `pip install {module}`", name=module)
    _extras.warn_if_untested(library)


class TensorBoard(Writer):
    """Writes event files into `log_dir`/RUN, a folder that the job's nodes should share."""

    def __init__(self, log_dir: str | os.PathLike[str]) -> None:
        _require("tensorboard", "tensorboard")
        if "://" in str(log_dir):
            raise ValueError(f"log_dir is {log_dir}, but must be a folder and not a URL")
        self._log_dir = Path(log_dir).absolute()
        if any(part.startswith("lockstep-code-") for part in self._log_dir.parts):
            raise ValueError(
                f"log_dir is {log_dir}, within the worker's copy of the job's code, which is "
                "removed after the job; give an absolute path"
            )

    def _open(self, run: str, job: str, delivered: int) -> int:
        from tensorboard.compat.proto.event_pb2 import Event

        # TensorBoard reads a folder's files in the order of their names.
        self._path = self._log_dir / run / f"events.out.tfevents.{time.time():.6f}.lockstep"
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._append([Event(wall_time=time.time(), file_version="brain.Event:2")])
        return delivered

    def _write(self, rows: Sequence[Row]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        events = []
        for row in rows:
            event = Event(wall_time=row.time, step=row.step)
            for name, value in row.figures.items():
                event.summary.value.add(tag=name, simple_value=value)
            if not row.figures:
                # TensorBoard then drops what it has read from this step on.
                event.step, event.session_log.status = row.step + 1, SessionLog.START
            events.append(event)
        self._append(events)

    # The library's own writers flush on a thread that hides their errors.
    def _append(self, events: Sequence[Any]) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        records = io.BytesIO()
        for event in events:
            RecordWriter(records).write(event.SerializeToString())
        with self._path.open("ab") as file:
            file.write(records.getvalue())
            file.flush()
            os.fsync(file.fileno())


class MLflow(Writer):
    """Logs to an MLflow run, which it finds again by the tag "lockstep.run"."""

    _RUN_TAG = "lockstep.run"

    def __init__(
        self,
        experiment: str | None = None,
        *,
        tracking_uri: str | None = None,
        run_name: str | None = None,
        params: Mapping[str, object] | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        """
        Args:
            experiment: The experiment's name. It is created if need be. Default:
                MLFLOW_EXPERIMENT_NAME, MLFLOW_EXPERIMENT_ID, or MLflow's default experiment.
            tracking_uri: Default: MLFLOW_TRACKING_URI.
            run_name: Default: the run's id in Lockstep.
            params: The run's parameters. MLflow keeps the first value of each.
            tags: The run's tags.
        """
        _require("mlflow", "mlflow-skinny")
        self._experiment, self._tracking_uri, self._run_name = experiment, tracking_uri, run_name
        self._params = {name: str(value) for name, value in (params or {}).items()}
        self._tags = dict(tags or {})

    def _open(self, run: str, job: str, delivered: int) -> int:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client = client = MlflowClient(self._tracking_uri)
        experiment = self._experiment_id()
        found = client.search_runs([experiment], f"tags.`{self._RUN_TAG}` = '{run}'")
        tags = self._tags | {self._RUN_TAG: run}
        own = (
            found[-1] if found else client.create_run(experiment, None, tags, self._run_name or run)
        )
        self._run_id = own.info.run_id
        client.update_run(self._run_id, "RUNNING")
        params = [Param(*item) for item in self._params.items() if item[0] not in own.data.params]
        client.log_batch(self._run_id, params=params, synchronous=True)
        return delivered

    def _experiment_id(self) -> str:
        from mlflow import MlflowException

        name = self._experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if not name:
            return os.environ.get("MLFLOW_EXPERIMENT_ID", "0")
        if self._client.get_experiment_by_name(name) is None:
            try:
                self._client.create_experiment(name)
            except MlflowException as error:
                # Another job of the sweep may have been faster.
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
        return str(self._client.get_experiment_by_name(name).experiment_id)

    def _write(self, rows: Sequence[Row]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(self._allowed(name), value, int(1000 * row.time), row.step)
            for row in rows
            for name, value in row.figures.items()
        ]
        self._client.log_batch(self._run_id, metrics, synchronous=True)

    @staticmethod
    def _allowed(name: str) -> str:
        """MLflow would refuse a whole batch for one name such as "acc@5" or "a//b"."""
        parts = re.sub(r"[^/\w.\- :]", "_", name[:240]).split("/")
        return "/".join(re.sub(r"^\.\.|^\.?$", "_", part) for part in parts)[:250]

    def _close(self, finished: bool) -> None:
        if finished or self._client.get_run(self._run_id).info.status == "RUNNING":
            self._client.set_terminated(self._run_id, "FINISHED" if finished else "KILLED")


class WandB(Writer):
    """Logs to a Weights & Biases run. Its charts have "lockstep/step" as their x-axis."""

    # W&B's own step can never go back, as a job's does in a rollback.
    _STEP = "lockstep/step"
    # The summary can reach the server before the history does, which is uploaded every 15 s. So the
    # marker in the summary covers only the rows that were logged this many seconds ago.
    _MARKER_LAG = 60.0

    def __init__(self, project: str | None = None, **options: Any) -> None:  # noqa: ANN401
        """`options` are passed to `wandb.init`, such as `name`, `config`, `group` or `mode`."""
        _require("wandb", "wandb")
        if taken := sorted(options.keys() & {"resume", "resume_from", "fork_from", "reinit"}):
            raise TypeError(f"Lockstep continues the run by itself, so remove `{taken[0]}`")
        # The options are pickled for another process, where the script's own classes are unknown.
        if (config := options.get("config")) is not None and not isinstance(config, Mapping | str):
            options["config"] = vars(config)
        self._options = {"project": project, **options}

    def _open(self, run: str, job: str, delivered: int) -> int:
        import wandb

        self._run = wandb.init(**{"id": run, "resume": "allow"} | self._options)
        self._marker = f"lockstep/event_of_{job}"
        self._run.define_metric(self._STEP, hidden=True)
        self._run.define_metric(self._marker, hidden=True)
        self._run.define_metric("*", step_metric=self._STEP)
        # The library uploads in the background and has no flush, so only the server knows what has
        # arrived. Offline, each leader writes the whole job.
        self._arrived = int(self._run.summary.get(self._marker, 0))
        self._on_their_way: collections.deque[tuple[float, int]] = collections.deque()
        return self._arrived

    def _write(self, rows: Sequence[Row]) -> None:
        old = time.monotonic() - self._MARKER_LAG
        while self._on_their_way and self._on_their_way[0][0] <= old:
            _, self._arrived = self._on_their_way.popleft()
        for row in rows:
            if row.figures:
                self._run.log(row.figures | {self._STEP: row.step, self._marker: self._arrived})
        self._on_their_way.append((time.monotonic(), rows[-1].seq))
        # `log` says nothing if the library's own service has died, but asking for the step raises.
        _ = self._run.step

    def _close(self, finished: bool) -> None:
        self._run.finish(exit_code=0 if finished else 1)
