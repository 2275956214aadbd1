"""The order of a data set that is too large for a stored shuffle."""

from harness import scripts

SCRIPT = """
import resource

class Numbers:
    def __len__(self):
        return 10**12

    def __getitem__(self, index):
        return index

def note(ids):
    batches.append(ids.tolist())
    return model.weight.sum()

batches, model = [], nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
run = lockstep.Run(model, optimizer, Numbers(), global_batch=4, micro_batch=2, num_workers=0)
for _ in run.steps(note, max_steps=int(sys.argv[1])):
    pass
with open("seen", "a") as file:
    print(*sum(batches[1:], []), file=file)
assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2**20
"""


def test_billions_of_samples_take_no_memory_and_keep_their_order_through_a_resume(tmp_path):
    def seen(folder, lengths, trainers):
        folder.mkdir()
        (folder / "train.py").write_text(scripts.PRELUDE + SCRIPT)
        for length in lengths:
            events = scripts.run(folder, trainers, "train.py", length, workers={"max_restarts": 0})
            assert events.finished["state"] == "succeeded"
        return sorted(map(int, (folder / "seen").read_text().split()))

    undisturbed = seen(tmp_path / "a", [6], 1)
    assert len(set(undisturbed)) == 24
    assert undisturbed[-1] > 10**11
    assert seen(tmp_path / "b", [3, 6], 2) == undisturbed
