import pytest

from fitprof.analysis.compare import compare
from tests.records import noise, simulated


def test_the_changed_phase_and_setting_are_shown():
    before, after = simulated(noise(0), loader=60), simulated(noise(0))
    after.setup.num_workers = 4
    result = compare([before], [after])
    changes = {change.name: change for change in result.changes}
    assert result.settings == {"profile.num_workers": ("0", "4")}
    assert changes["step/total_ms"].change == pytest.approx(100 / 159 - 1)
    assert changes["step/loader_ms"].verdict == "lower"
    assert changes["step/forward_ms"].verdict == "no clear difference"
    assert "One run per side" in result.warnings[0]


def test_several_runs_a_side_show_the_noise_between_runs():
    before, after = (
        [simulated(level * noise(0)) for level in side] for side in ((0.8, 1, 1.2), (0.9, 1.1, 1.3))
    )
    result = compare(before, after)
    assert (result.changes[0].verdict, result.warnings) == ("no clear difference", [])


def test_another_batch_size_is_compared_per_sample():
    result = compare([simulated(noise(0))], [simulated(2 * noise(0), batch_size=64)])
    assert result.per_sample
    assert result.changes[0].change == pytest.approx(0)
    assert "batch size" in result.warnings[0]
