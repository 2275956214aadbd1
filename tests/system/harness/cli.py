"""Runs one `lockstep` command to its end."""

import subprocess

from .programs import TIMEOUT, Events, environment, program_path


def lockstep(*arguments, check=True, cwd=None, env=None):
    result = subprocess.run(
        [program_path("lockstep"), *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
        cwd=cwd,
        env=env or environment(),
        check=False,
    )
    assert not check or result.returncode == 0, result.stdout[-2000:] + result.stderr
    return result


def refusal(*arguments, statuses=(1, 2), **options):
    """Asserts that the command fails with one line on standard error, and returns that line."""
    result = lockstep(*arguments, check=False, **options)
    assert result.returncode in statuses, result.stderr
    (line,) = result.stderr.splitlines()
    return line


def run(job, trainers, *flags, **options):
    """Runs a job file with `lockstep run`, and returns its events."""
    result = lockstep("run", job, "--workers", trainers, "--json", *flags, **options)
    return Events.parse(result.stdout.splitlines())
