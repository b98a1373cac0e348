"""The terminal's words and tables."""

from hypothesis import given
from hypothesis import strategies as st

from fitprof.render import grid, terminal, verdict
from tests.analysis.test_findings import PLANTED, tiny_work
from tests.records import simulated
from tests.training import python

WORDS = st.text("ab/_.-", min_size=1, max_size=25)
CELLS = st.lists(WORDS, min_size=1, max_size=4).map(" ".join)


@given(
    st.integers(2, 12).flatmap(
        lambda n: st.lists(st.tuples(CELLS, *[WORDS] * n), min_size=2, max_size=5)
    )
)
def test_a_table_fits_80_columns_and_breaks_no_word(rows):
    lines = grid.lines(rows, 1, 78)
    assert max(map(len, lines)) <= 78
    assert set(" ".join(lines).split()) == {word for row in rows for word in " ".join(row).split()}


def test_a_verdict_is_words_with_its_id_beside_them():
    assert verdict.TITLES.keys() >= PLANTED.keys()
    text = str(simulated(loader=330))
    assert text.startswith("fitprof verdict: training waits for the data loader (loader_bound)")
    assert "loader share 77%" in " ".join(text.split()) and "overhead" not in text


def test_the_estimate_stays_short_for_many_inputs_and_counts_what_it_leaves_out():
    cost = tiny_work().estimate
    cost.named_inputs = ", ".join(f"field_{n} (32, 128)" for n in range(40))
    cost.uncounted = [f"custom::op_{n}" for n in range(30)]
    text = terminal.estimate_line(cost)
    assert len(text.splitlines()) <= 3 and " ".join(text.split()).endswith("op_1 and 28 more")


def test_a_default_run_names_its_shapes_and_has_no_line_of_torchs_allocator():
    script = """
import torch
from tests.training import Tiny, fit

class Named(Tiny):
    def loss(self, batch):
        return self(batch["image"]).sum()

fit(Named(), torch.utils.data.DataLoader([{"image": torch.zeros(8)}] * 48, 4), verbose=True)
print("fitprof has ended", file=__import__("sys").stderr, flush=True)
old = [torch.ones(9) for _ in range(1000)]
with torch.profiler.profile(profile_memory=True):
    old.clear()
"""
    done = python("-c", script)
    during, after = done.stderr.split("fitprof has ended")
    assert ("unknown size" in during, "unknown size" in after) == (False, True)
    assert "estimate for image (4, 8)" in done.stdout
