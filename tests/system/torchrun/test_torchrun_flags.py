"""torchrun's flags for output and for processes, beside torchrun itself."""

import json
import re
import signal
import subprocess

import pytest
from harness.cli import lockstep, refusal
from harness.programs import TIMEOUT, Program, environment, program_path

# Each line names its stream and its rank. One has a byte that is not UTF-8.
TALK = r"""
echo "said out $RANK apple"; echo "said out $RANK a,b"; echo "said out $RANK plum"
echo "said err $RANK pear" >&2; echo "said err $RANK plum" >&2; printf 'raw \377\n'
test "$(basename "$(dirname "$TORCHELASTIC_ERROR_FILE")")" = "$LOCAL_RANK"
"""


def launched(launcher, folder, *arguments, **variables):
    """Returns what a launcher shows on each stream, and what it writes into `folder`."""
    python = program_path("python")
    command = {
        "torchrun": [python, "-m", "torch.distributed.run"],
        "lockstep": [program_path("lockstep"), "run"],
    }[launcher]
    folder.mkdir()
    result = subprocess.run(
        [*command, *map(str, arguments)],
        cwd=folder,
        env=environment(**variables),
        capture_output=True,
        timeout=TIMEOUT,
        check=True,
    )

    def said(text):
        lines = re.sub(rb"(?m)^\[local rank \d\] ", b"", text).splitlines()
        return sorted(line for line in lines if b"said" in line)

    files = {}
    for path in folder.rglob("*"):
        name = re.sub(r"/id_\w+", "/RUN", str(path.relative_to(folder)))
        files[name] = None if path.is_dir() else path.read_bytes()
        if "filtered" in name:
            files[name] = said(files[name])
    return said(result.stdout), said(result.stderr), files


@pytest.mark.parametrize(
    ("flags", "variables"),
    [
        (
            "--redirects 0:2,1:1 -t 0:1,2:3,3:3 --local_ranks_filter 0,1,2 --role w "
            "--duplicate-stdout-filters apple,a,,b --duplicate_stderr_filters pear",
            {},
        ),
        (
            "--logs-specs default --event-log-handler null --start-method spawn",
            {
                "PET_TEE": "1",
                "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "${role_name}/$rank $$ $x ${hostname}: ",
            },
        ),
    ],
)
def test_output_goes_where_torchrun_sends_it(tmp_path, flags, variables):
    common = "--nproc-per-node 4 --rdzv-backend c10d --rdzv-endpoint localhost:0 --rdzv-id id"
    arguments = f"{common} --log-dir logs {flags} --no-python sh -c".split()
    theirs, ours = (
        launched(name, tmp_path / name, *arguments, TALK, **variables)
        for name in ("torchrun", "lockstep")
    )
    assert ours == theirs
    assert theirs[0]
    assert b"raw \xff\n" in theirs[2]["logs/RUN/attempt_0/2/stdout.log"]


def test_each_attempt_has_its_folder_and_a_redirected_error_is_still_the_cause(tmp_path):
    script = "echo attempt $TORCHELASTIC_RESTART_COUNT >&2; exit 3"
    flags = ("-r", 3, "--max-restarts", 1, "--no-python", "sh", "-c", script)
    result = lockstep("run", *flags, env=environment(TMPDIR=str(tmp_path)), check=False)
    assert result.stderr.endswith("exited with status 3: attempt 1 (2 attempts failed)\n")
    files = sorted(tmp_path.glob("torchelastic_*/*/attempt_*/0/stderr.log"))
    assert [file.read_text() for file in files] == ["attempt 0\n", "attempt 1\n"]
    assert str(files[0].parents[2]) in result.stderr


def test_submitted_job_writes_on_its_nodes_and_logs_what_is_shown(tmp_path, cluster):
    cluster.worker("a", 2)
    flags = ("--nproc-per-node", 2, "--tee", 1, "--local-ranks-filter", 1, "--log-dir", "logs")
    words = ("submit", "--coordinator", cluster.address, "--set=working_dir=.", *flags)
    job = lockstep(*words, "--no-python", "sh", "-c", "echo $RANK", cwd=tmp_path).stdout.strip()
    assert cluster.watch(job).wait() == 0
    assert cluster.cli("logs", job) == "[default1]:1\n"
    files = sorted(tmp_path.glob(f"logs/{job}_*/attempt_0/*/stdout.log"))
    assert [file.read_text() for file in files] == ["0\n", "1\n"]


def test_run_path_and_the_variables_of_a_process_are_torchruns(tmp_path):
    script = tmp_path / "train"
    script.write_text("""if True:
        import json, os, sys
        names = "RANK LOCAL_RANK MASTER_ADDR TORCHELASTIC_SIGNALS_TO_HANDLE".split()
        seen = json.dumps([__name__, sys.argv, [os.environ[name] for name in names]])
        sys.stdout.write(f"said {seen}\\n")
        """)
    flags = "--standalone --nproc-per-node 2 --local-addr 127.0.0.1 --virtual-local-rank "
    flags += "--signals-to-handle SIGTERM,SIGUSR1 --no-python"
    arguments = (*flags.split(), script, "--tee", "x")
    variables = {"PET_RUN_PATH": "1", "PYTHON_EXEC": "false", "CUDA_VISIBLE_DEVICES": "-1,-1"}
    theirs, ours = (
        launched(name, tmp_path / name, *arguments, **variables)[0]
        for name in ("torchrun", "lockstep")
    )
    assert ours == theirs
    assert json.loads(ours[1].removeprefix(b"said "))[2][:2] == ["1", "0"]


def test_further_signal_reaches_the_script():
    script = "trap 'echo saved; exit' USR1; echo ready; while :; do sleep 0.1; done"
    flags = ("--signals-to-handle", "SIGTERM,SIGUSR1", "--no-python", "sh", "-c", script)
    with Program("lockstep", "run", *flags) as run:
        run.expect(lambda line: line.endswith("ready") or None)
        run.signal(signal.SIGUSR1)
        assert run.wait() == 128 + signal.SIGUSR1
    assert "[local rank 0] saved" in run.lines


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("run --tee 4", "--tee is '4'; give 1 for stdout"),
        ("run -r 0:1,1", "--redirects is '0:1,1'"),
        ("run --set logs.tee=all", "logs.tee is 'all'"),
        ("run --local-ranks-filter one", "give local ranks"),
        ("run --log-dir /dev/null/logs", "/dev/null"),
        ("run --signals-to-handle SIGKILL", "--signals-to-handle is 'SIGKILL'"),
        ("run --numa-binding near", "use one of node, socket"),
        ("run --numa-binding node", "--numa-binding needs GPUs"),
        ("run --logs-specs mine", "loads no plug-ins"),
        ("run --print-completion bash", "'lockstep completion'"),
        ("run --local-addr 192.0.2.1", "--local-addr must be an address of this machine"),
        ("run -m", "--no-python excludes --module"),
        ("submit --local-addr 127.0.0.1", "--advertise"),
        ("submit --nnodes 2 --node-rank 1", "'submit' is given once"),
    ],
)
def test_bad_value_is_refused_by_name(flags, complaint):
    assert complaint in refusal(*flags.split(), "--no-python", "true")
