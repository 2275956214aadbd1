"""Prints each check's result as it comes, and writes it to the report file."""

import collections
import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, TypeAlias

from .check import Figure

State: TypeAlias = Literal["ok", "failed", "skipped"]

# The report keeps so many characters from each end of a long log.
_LOG_END = 200_000


@dataclasses.dataclass
class Result:
    check: str
    state: State = "ok"
    seconds: float = 0
    remarks: list[str] = dataclasses.field(default_factory=list)
    figures: list[Figure] = dataclasses.field(default_factory=list)
    logs: dict[str, str] = dataclasses.field(default_factory=dict)

    def as_text(self) -> str:
        lines = [f"{self.state:8}{self.check:24}{self.seconds:4.0f} s  {'; '.join(self.remarks)}"]
        for figure in self.figures:
            line = f"{'':10}{figure.name:36}{figure.value:10.3f} {figure.unit}"
            if figure.target is not None:
                line += (
                    f"  (target: at most {figure.target:g}, {'met' if figure.met else 'MISSED'})"
                )
            lines.append(line)
        return "\n".join(lines)

    def as_event(self) -> dict[str, object]:
        return {
            "event": "check",
            "check": self.check,
            "state": self.state,
            "detail": "; ".join(self.remarks),
            "figures": [dataclasses.asdict(figure) for figure in self.figures],
        }


class Report:
    """Rewrites the whole file after each result, in case the command is killed."""

    def __init__(self, path: Path, versions: str, *, as_json: bool) -> None:
        self._path, self._versions, self._as_json = path, versions, as_json
        self._results: list[Result] = []
        self._write()

    @property
    def passed(self) -> bool:
        return all(result.state != "failed" for result in self._results)

    def add(self, result: Result) -> None:
        self._results.append(result)
        self._write()
        self._print(result.as_text(), result.as_event())

    def finish(self, *, passed: bool) -> None:
        states = collections.Counter(result.state for result in self._results)
        missed = sum(figure.met is False for result in self._results for figure in result.figures)
        summary = f"{states['ok']} ok, {states['failed']} failed, {states['skipped']} skipped"
        if missed:
            summary += f"; targets missed: {missed}"
        event = {"event": "finished", "passed": passed, "report": str(self._path)}
        self._print(f"{summary}. The report is {self._path}", event)

    def _print(self, text: str, event: Mapping[str, object]) -> None:
        print(json.dumps(event) if self._as_json else text, flush=True)

    def _write(self) -> None:
        sections = [self._versions, "\n".join(result.as_text() for result in self._results)]
        for result in self._results:
            for title, log in result.logs.items():
                if len(log) > 2 * _LOG_END:
                    log = f"{log[:_LOG_END]}\n[...]\n{log[-_LOG_END:]}"
                if log:
                    sections.append(f"==== {result.check}: {title}\n{log.rstrip()}")
        self._path.write_text("\n\n".join(sections) + "\n", errors="replace")
