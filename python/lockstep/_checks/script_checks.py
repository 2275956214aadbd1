"""Runs each check at its moment of the loop, and collects the warnings."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .._loss import LossFunction
from .._state.model import Model
from .._state.model_settings import ModelSettings
from .._state.parts import Stateful
from .data_consistency import DataSummary
from .metric_objects import MetricObjectCheck
from .script_record import ScriptRecord
from .shared_variables import SharedVariableCheck
from .unregistered_state import UnregisteredStateCheck


class ScriptChecks:
    """All the checks of one Run. Only the loop's thread calls them."""

    def __init__(
        self,
        model: Model,
        *,
        registered: Mapping[str, Any],
        values: Mapping[str, object],
        growing_parts: Sequence[Stateful],
        device: torch.device,
        summarize_data: Callable[..., DataSummary],
        is_joining: Callable[[], bool],
    ) -> None:
        """
        Args:
            model: The Run's model.
            registered: The optimizer and the registered objects, by name. More may be added.
            values: The dict behind `Run.values`.
            growing_parts: The parts of the state to which the loop may add what cannot be saved.
            device: The trainer's device.
            summarize_data: `data_consistency.probe`, with all its arguments but `warn`.
            is_joining: Returns whether a state that is being loaded comes from another trainer.
        """
        self.warnings: list[str] = []
        """The warnings that have yet to be sent to the engine."""
        self._growing_parts, self._summarize_data = growing_parts, summarize_data
        warn = self.warnings.append
        # The two checks share this, so that each variable is named in one warning at most.
        reported: set[str] = set()
        self.unregistered_state = UnregisteredStateCheck(
            model.module, registered, values, device, warn, reported
        )
        self._metric_objects = MetricObjectCheck(model.module, warn, reported)
        self.shared_variables = SharedVariableCheck(model.module)
        self.record = ScriptRecord(
            ModelSettings(model),
            model.module,
            registered,
            is_joining,
            warn,
        )
        """The model's settings and the script's record, which the Run adds to the state."""

    def before_loop(self) -> None:
        self.record.begin(self._summarize_data(warn=self.warnings.append))

    def before_steps(self) -> None:
        self.record.check_settings()

    def before_body(self) -> None:
        self.unregistered_state.before_body()

    def after_epoch(self) -> None:
        # A value that cannot be saved is refused here, as the first checkpoint may be far off.
        for part in self._growing_parts:
            part.state_dict()
        self.unregistered_state.after_epoch()

    def wrap_loss(self, loss: LossFunction, evaluation: str | None = None) -> LossFunction:
        """Returns the loss function to use for training, or for the named evaluation."""
        return self._metric_objects.wrap_loss(loss, evaluation)
