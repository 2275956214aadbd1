"""Whatever a program does and whoever dies, it ends as in plain PyTorch, or is refused."""

import concurrent.futures
import os
import random
import shutil

import pytest
from differential.checks import KNOWN_TRAPS, after_epoch_0, check, check_trap
from differential.program import Plan
from harness.programs import NCCL_STAND_IN

# The job's environment for each way of reducing gradients.
BACKENDS = {"shared_memory": {}, "nccl": {"LD_PRELOAD": str(NCCL_STAND_IN)}}


def check_seed(folder, seed):
    plan, chance = Plan.draw(seed), random.Random(-seed)
    jobs = [(chance.randint(1, 3), plan.epochs)]
    if chance.random() < 0.3:
        jobs.insert(0, (chance.randint(1, 3), chance.randrange(1, plan.epochs)))
    backend = chance.choice(sorted(BACKENDS))
    workers = {"max_restarts": 3} | chance.choice([{}, {}, {"min": 1}])
    keys = {"workers": workers, "checkpoint": {"every_steps": chance.choice([0, 1, 2, 5])}}
    try:
        outcome = check(folder / str(seed), plan, jobs, env=BACKENDS[backend], **keys)
    except Exception as error:
        return f"seed {seed} on {backend}, {jobs}, {keys}, {plan}: {error!r}"
    shutil.rmtree(folder / str(seed))
    return outcome


def check_seeds(folder, seeds):
    with concurrent.futures.ThreadPoolExecutor(2 * len(os.sched_getaffinity(0))) as pool:
        outcomes = []
        for outcome in pool.map(lambda seed: check_seed(folder, seed), seeds):
            outcomes.append(outcome)
            if outcome not in ("equal", "refused"):
                print(outcome, flush=True)
    print(f"{outcomes.count('equal')} equal and {outcomes.count('refused')} refused")
    assert set(outcomes) <= {"equal", "refused"}
    # A seed that is repeated alone may be one that is rightly refused.
    assert len(outcomes) == 1 or outcomes.count("equal") > 0.8 * len(outcomes)


@pytest.mark.parametrize("trap", KNOWN_TRAPS)
def test_known_trap(tmp_path, trap):
    check_trap(tmp_path / "job", trap, env=BACKENDS["nccl"])


def test_module_that_a_joiner_lacks_is_refused(tmp_path):
    plan = Plan(kills=[(5, "body", "other")], **after_epoch_0("add_module"))
    assert check(tmp_path / "job", plan, [(2, 3)]) == "refused"


def test_a_few_seeds(tmp_path):
    check_seeds(tmp_path, range(36))


@pytest.mark.slow
def test_soak(tmp_path):
    """SEEDS=FIRST:END chooses them."""
    check_seeds(tmp_path, range(*map(int, os.environ.get("SEEDS", "0:2000").split(":"))))
