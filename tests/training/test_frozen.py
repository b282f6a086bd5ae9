"""The neutral parts of sharing, on plain arrays."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cerebro.data.loading.loader import FixedBlock
from cerebro.errors import StoreError
from cerebro.models import arrays, frozen
from cerebro.models.frozen import FrozenFiles, digest_weight
from cerebro.storage.search_folder import SearchFolder
from cerebro.training.frozen.outputs import KeptOutputs
from cerebro.training.frozen.weights import FrozenWeights, WeightPool

SIZE = 8192


class Plain:
    """`ModelWeights` whose arrays are replaced, and never written to."""

    def __init__(self, *fills):
        self.arrays = [np.full(SIZE, fill, "float32") for fill in fills]
        self.trains = set()

    def __len__(self):
        return len(self.arrays)

    def frozen(self):
        return [n for n in range(len(self)) if n not in self.trains]

    def kind(self, position):
        return None

    def peek(self, position):
        return self.arrays[position]

    tensor = peek

    def count_bytes(self, position):
        return self.arrays[position].nbytes

    def digest(self, position):
        return digest_weight(self.arrays[position])

    def use(self, position, tensor):
        self.arrays[position] = tensor

    def is_unchanged(self, position, tensor):
        return False

    def read(self, positions):
        return [self.arrays[n].copy() for n in positions]

    def assign(self, values):
        for position, value in values.items():
            self.arrays[position] = value.copy()


@pytest.fixture
def files(store):
    return FrozenFiles(SearchFolder(store, "s"))


ACTIONS = st.tuples(
    st.sampled_from(["change", "thaw", "take"]), *(st.integers(0, 2) for _ in range(2))
)


@given(st.lists(ACTIONS, max_size=10))
def test_trials_that_share_memory_behave_as_if_they_did_not(actions):
    pool, starts = WeightPool(None), [(0, 0, 1), (0, 0, 1), (0, 2, 1)]
    models, expected = [Plain(*start) for start in starts], [list(start) for start in starts]
    trials = [FrozenWeights(model, pool) for model in models]
    saved = [trial.values() for trial in trials]
    assert models[0].arrays[0] is models[2].arrays[0] is not models[0].arrays[1]

    for action, trial, other in actions:
        if action == "take":
            trials[trial].assign(saved[other])
            expected[trial] = list(expected[other])
        else:
            if action == "thaw":
                models[trial].trains.add(other)
                trials[trial].settle()
            models[trial].arrays[other] = models[trial].arrays[other] + 10
            expected[trial][other] += 10
        saved[trial] = trials[trial].values()
        assert [[array[0] for array in model.arrays] for model in models] == expected


def test_a_weight_that_must_come_from_a_missing_file_is_named(store, files):
    values = FrozenWeights(Plain(1), WeightPool(files)).values()
    store.delete(f"{store.runs_path}/s/frozen")

    with pytest.raises(StoreError, match="a frozen weight, is missing"):
        FrozenWeights(Plain(2), WeightPool(files)).assign(values)


def test_a_checkpoint_holds_only_what_travels_and_can_be_made_whole(files):
    model = Plain(1, 2, 3)
    model.trains = {1}
    content = arrays.dumps(FrozenWeights(model, WeightPool(files)).values())

    assert len(content) < 1.1 * model.arrays[1].nbytes
    assert frozen.restore_variables(content, files) == arrays.dumps({"weights": model.arrays})


def test_a_thin_file_gives_back_the_very_bytes(files):
    weights = [np.zeros(SIZE), np.zeros(2 * SIZE), np.arange(SIZE), np.ones(3), np.ones(SIZE)]
    digests = list(map(digest_weight, weights))
    files.write(dict(zip(digests, weights, strict=True)))

    @settings(max_examples=30)
    @given(st.lists(st.integers(0, 3) | st.binary(max_size=9), max_size=6))
    def check(parts):
        content = b"".join(p if isinstance(p, bytes) else weights[p].tobytes() for p in parts)
        used = [p for p in parts if isinstance(p, int)] + [4]
        thin = frozen.thin_out(content, [(digests[n], weights[n]) for n in used])
        assert (thin is None) == (min(used) > 2)
        assert thin is None or frozen.restore_file(thin, files) == content

    check()


def test_outputs_fill_memory_and_then_disk_and_give_way_only_when_unwanted(store):
    kept, user = KeptOutputs(80, 160, store.scratch_file), Plain()
    blocks = [FixedBlock(number, []) for number in range(4)]

    def fill(key):
        kept.want(user, [key])
        for block in blocks[:3]:
            kept.put(key, block, [np.full((2, 5), block.id)])

    fill("old")
    with pytest.warns(UserWarning, match="disk_cache_size_gb"):
        kept.put("old", blocks[3], [np.zeros(10)])
    assert [kept.get("old", block)[0].sum() for block in blocks[:3]] == [0, 10, 20]
    assert kept.get("old", blocks[3]) is None
    fill("new")
    assert [kept.get(key, blocks[2]) is None for key in ("old", "new")] == [True, False]
