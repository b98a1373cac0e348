"""The batch for which a script is planned."""

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from fitprof.loops.planning import batches


def test_the_long_end_of_a_sorted_data_set_that_is_too_slow_to_read_is_found(clock, monkeypatch):
    monkeypatch.setattr(batches, "time", clock)

    class Sorted:
        def __len__(self):
            return 100_000

        def __getitem__(self, index):
            clock.spend(10)
            return torch.zeros(1 + index // 100 + index % 8)

    loader = DataLoader(Sorted(), 2, collate_fn=lambda texts: pad_sequence(texts, True))
    found = batches.largest(next(iter(loader)), loader, lambda batch: batch)
    # 10 s read 1,000 samples, which all miss the longest 2% with a chance of 2e-9.
    assert found.batch.shape[1] > 980
    assert "drawn from all 100,000; others may need more memory" in found.notes[0]
