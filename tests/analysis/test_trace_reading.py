import codecs
import gzip
import json
import random
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fitprof.analysis.findings import trace_findings
from fitprof.analysis.traces import reader
from fitprof.analysis.traces.analyse import analyse_with_work
from fitprof.collect.traces.trace_file import pack
from fitprof.record.storage import InputError


def test_the_real_traces(corpus):
    expected = json.loads((corpus / "expected.json").read_text())
    checked = 0
    for file in corpus.glob("*.gz"):
        wanted = expected.get(file.name)
        if file.name.startswith("not_a_trace"):
            with pytest.raises(InputError, match=r"not a torch\.profiler trace"):
                analyse_with_work(file)
            continue
        trace = analyse_with_work(file)
        if wanted is None:  # the corpus has independent figures for only some
            continue
        for key, value in wanted.items():
            tolerance = {"rel": 1e-3, "abs": 2} if key.endswith("_us") else {"abs": 0}
            assert trace.figures[key] == pytest.approx(value, **tolerance), (file.name, key)
        assert ("device_busy_us" in trace.figures) == bool(wanted["kernels"])
        if "resnet50" in file.name:
            assert ("loader_bound" in [f.id for f in trace_findings(trace)]) == (
                "workers0" in file.name
            )
        checked += 1
    assert checked >= 7


spans = st.lists(st.tuples(st.integers(0, 200), st.integers(1, 30)), min_size=1, max_size=25)
names = st.sampled_from(["gemm", 'a"}, {"b', "é\\", "[{"])


def covered(intervals):
    return {t for start, length in intervals for t in range(start, start + length)}


@given(
    spans,
    spans,
    names,
    st.sets(st.sampled_from(["bom", "bare", "gzip", "text ids", "indent"])),
    st.integers(40, 999),
)
def test_any_spelling_of_a_trace_gives_the_figures_of_a_count_by_hand(
    compute, talk, name, spelling, block
):
    events = [
        {
            "ph": "X",
            "cat": "kernel",
            "name": label,
            "pid": 0,
            "tid": "7" if "text ids" in spelling else 7,
            "ts": 1e12 + ts,
            "dur": dur,
        }
        for label, group in ((name, compute), ("ncclDevKernel_AllReduce", talk))
        for ts, dur in group
    ]
    random.Random(block).shuffle(events)
    document = (
        events
        if "bare" in spelling
        else {"meta": [{"a": 1}, {"b": 2}], "traceEvents": events, "after": [{}, {}]}
    )
    data = (
        codecs.BOM_UTF8 * ("bom" in spelling)
        + json.dumps(document, indent=1 if "indent" in spelling else None).encode()
    )
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(reader, "BLOCK_BYTES", block):
        file = Path(folder, "trace.json")
        file.write_bytes(gzip.compress(data) if "gzip" in spelling else data)
        figures = analyse_with_work(file).figures
    assert figures["kernels"] == len(events)
    assert figures["kernel_us"] == sum(dur for _, dur in compute + talk)
    assert figures["device_busy_us"] == len(covered(compute + talk))
    assert figures["exposed_communication_us"] == len(covered(talk) - covered(compute))


WHOLE = json.dumps(
    {"traceEvents": [{"ph": "X", "cat": "cpu_op", "name": "aten::add", "ts": 1, "dur": 2}] * 99}
).encode()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (WHOLE[:-40], "truncated"),
        (gzip.compress(WHOLE)[:-20], "truncated"),
        (b'{"hello": 1}', "not a torch.profiler trace"),
        (WHOLE.replace(b"cpu_op", b"browser"), "no operators or kernels"),
        (b"[1, 2]", "not a torch.profiler trace"),
        (b"\x89PNG", "not JSON"),
        (b"[" * 100_000, "nested deeper"),
        (gzip.compress(b" " * 3_000_000), "past the limit"),
    ],
    ids=range(9),
)
def test_bad_files_name_their_cause(content, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "MAX_UNPACKED_BYTES", 1 << 20)
    (tmp_path / "trace.json").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        analyse_with_work(tmp_path / "trace.json")


def test_a_packed_gpu_trace_keeps_its_figures_and_tensorboard_finds_its_kernels(corpus, tmp_path):
    from torch_tb_profiler.profiler.data import RunProfileData

    source, raw, packed = (
        next(corpus.glob("amd*.gz")),
        tmp_path / "raw.json",
        tmp_path / "packed.json.gz",
    )
    raw.write_bytes(gzip.decompress(source.read_bytes()))
    pack([raw], packed)
    figures = analyse_with_work(source).figures
    assert analyse_with_work(packed).figures == figures
    operators = RunProfileData.parse("worker", "1", str(packed), str(tmp_path)).op_list_groupby_name
    on_device = sum(operator.self_device_duration for operator in operators)
    assert on_device == pytest.approx(figures["kernel_us"] + figures["copy_us"], rel=0.01)
