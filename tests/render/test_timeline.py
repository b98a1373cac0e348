"""The timeline and the flame graph in a browser, and what the other pages print."""

import io
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fitprof
from fitprof.analysis.findings import Finding
from fitprof.record.parts import Stack, StackFrame
from fitprof.render import charts, markdown, pages
from tests.analysis.test_real_traces import event, step, write
from tests.analysis.test_snapshots import saved, simulate
from tests.cli.test_commands import call
from tests.job_traces import Job, collective, work
from tests.records import simulated
from tests.render.test_exploring import show
from tests.training import fit


def open_page(page, source, width=514):
    page.set_viewport_size({"width": width, "height": 900})
    page.on("pageerror", lambda error: pytest.fail(str(error)))
    page.goto(Path(call("report", source, "-o", "pages/page.html").strip()).as_uri())
    return page.locator(".timeline")


def lane(figure, name):
    return figure.locator(".bar").nth(figure.locator(".names span").all_inner_texts().index(name))


@pytest.mark.parametrize("width", [400, 514])
@pytest.mark.parametrize("kernels", [312, 9000])
def test_a_stretch_is_drawn_as_busy_as_it_is(page, width, kernels):
    gap = 11_000 / kernels
    events = [event("kernel", "k", n * gap, 0.97 * gap, 7) for n in range(kernels)]
    events += [event("kernel", "k", 22_000 + n * gap, 0.05 * gap, 7) for n in range(kernels)]
    figure = open_page(page, write([step(1, 0, 33_000), *events]), width)
    picture = Image.open(io.BytesIO(lane(figure, "kernels").screenshot())).convert("RGB")
    red = np.asarray(picture)[5, :, 0].astype(float)
    strength = (0xF5 - red) / (0xF5 - 0x7A)  # from the lane's own colour to a kernel's
    busy, idle, sparse = (third[3:-3] for third in np.array_split(strength, 3))
    assert (busy.min() > 0.8, abs(idle).max() < 0.02, 0.1 < sparse.mean() < 0.35) == (True,) * 3
    lane(figure, "kernels").hover(position={"x": 20, "y": 9})
    told = "kernels take" if kernels > 2000 else f"k takes {0.97 * gap:.3g} µs"
    assert told in figure.locator("output").inner_text()


def test_the_longest_gap_has_its_cause_and_its_function(page):
    events = [event("python_function", "train.py(7): main", 0, 30_000)]
    for n, pause in enumerate((100, 100, 6000)):
        at = 10_000 * n
        events += [step(n, at, 10_000), event("cpu_op", "aten::sort", at + 2000, pause)]
        events.append(event("python_function", "data.py(31): shuffle", at + 1990, pause + 20))
        events.append(event("kernel", "first", at, 2000, 7))
        events.append(event("kernel", f"second{n}", at + 2000 + pause, 7990 - pause - n, 7))
    figure = open_page(page, write(events))
    figure.get_by_text("Longest gap").click()
    assert figure.locator("output").inner_text() == (
        "A gap of 6 ms, from 2 ms: the CPU is in aten::sort at data.py:31 in shuffle"
    )
    assert figure.locator(".of-step").input_value() == "step 2"
    figure.get_by_text("Longest kernel").press("Enter")
    assert figure.locator("output").inner_text().startswith("second0 takes 7.89 ms")


def test_the_rank_and_the_step_can_be_chosen(page):
    program = [work(10_000, lambda rank, step: 1000 * step * rank), collective("allreduce", 2000)]
    figure = open_page(page, Job(3, program).write())
    figure.get_by_label("Step").first.select_option("step 13")
    for rank, ms in ((2, 2), (0, 8)):
        figure.locator(".of-trace").select_option(f"rank {rank}")
        assert f"step 13 of rank {rank}: 18 ms" in figure.locator("h3").inner_text()
        lane(figure, "communication").locator("i").last.tap()
        assert f"takes {ms} ms" in figure.locator("output").inner_text()


def test_a_trace_without_steps_and_with_collectives_on_the_cpu(page):
    events = [event("cpu_op", "aten::mm", 0, 3000), event("cpu_op", "aten::add", 9000, 1000)]
    figure = open_page(
        page, write([*events, event("user_annotation", "gloo:all_reduce", 3000, 5000, 2)])
    )
    assert "the whole trace" in figure.locator("h3").inner_text()
    assert lane(figure, "communication").inner_text() == "gloo:all_reduce"


def test_the_flame_graph_by_keyboard_and_finger(page):
    run, phase = simulated(), StackFrame("forward")
    outer = StackFrame("forward", "/src/net.py:12", "x = f(x)")
    inner = StackFrame("f", "/src/ops.py:3", "return x + 1")
    run.stacks = [
        Stack([phase, outer, inner], 5.0),
        Stack([phase, outer], 15.0),
        Stack([StackFrame("loader")], 10.0),
    ]
    show(page, run)
    figure, width = page.locator("#flame"), page.locator("#flame .area").bounding_box()["width"]
    figure.locator("button").last.focus()
    for key in ("Tab", "ArrowDown", "ArrowDown"):
        page.keyboard.press(key)
    assert (
        figure.locator("output").inner_text()
        == "ops.py:3 f: return x + 1: 5 ms per step, at /src/ops.py:3"
    )
    page.keyboard.press("Enter")
    assert figure.locator("i", has_text="ops.py:3").bounding_box()["width"] == pytest.approx(
        width, abs=2
    )
    page.keyboard.press("Escape")
    figure.locator("i", has_text="loader").tap()
    assert figure.locator("output").inner_text() == "loader: 10 ms per step"


def test_a_report_elsewhere_keeps_its_links(page):
    callback = fit(estimate=False, output_dir="my #1 runs")
    open_page(page, callback.run_dir)
    address = page.locator("#traces a").evaluate("link => link.href")
    assert address == next(callback.run_dir.glob("traces/*.gz")).as_uri()
    assert "it has no estimate" in call("memory", callback.run_dir, code=2)


def test_a_snapshots_page_has_its_chart(page):
    snapshot, moments = simulate(0)
    open_page(page, saved(snapshot))
    page.locator(".plot .area").focus()
    assert page.inner_text("output").endswith(f"{max(m.total() for m in moments) / 1024:.1f} KiB")


def test_code_is_shown_without_backticks_and_stays_text(page, monkeypatch):
    finding = Finding("slow_line", "At `x = a <b> c`.", "Run `fitprof tune`.")
    monkeypatch.setattr(pages, "findings", lambda _: [finding])
    show(page, simulated())
    assert page.locator(".finding code").all_inner_texts() == ["x = a <b> c", "fitprof tune"]
    assert "`" not in page.inner_text("main")


def test_no_two_parts_of_a_bar_share_a_colour():
    names = ["set-up", "loader", "steps", "validation", "other", *"abcdefg"]
    assert len({box.colour for box in charts.stacked(dict.fromkeys(names, 1), str, 12)}) == 12


def test_a_comparison_leads_with_the_slower_runs_verdict_and_the_settings(page):
    runs = [simulated(name=f"Net epochs=3 workers={n}", loader=ms) for n, ms in ((4, 1), (0, 200))]
    runs[0].setup.num_workers, runs[1].steps.phases_ms["other"] = 4, 0.99999
    runs[0].memory.peak_bytes, runs[1].memory.peak_bytes = 100_000, 99_999
    page.set_content(pages.comparison(fitprof.compare(*runs)))
    text = page.inner_text("main")
    assert "slower run, Net workers=0: training waits for the data loader" in text
    assert page.get_by_text("Settings that differ").bounding_box()["y"] < 350
    assert "epochs=3" not in text and not re.search(r"-0(\.0)?%", text)


def test_a_ranking_by_sample_shows_that_time_and_a_vast_interval_is_unclear():
    runs = [simulated(name=f"batch={size}", batch_size=size) for size in (10, 20)]
    runs.append(simulated([0.01] * 3 + [9], name="wild", batch_size=10))
    rows = {
        line.split()[0]: line for line in str(fitprof.compare(*runs)).splitlines() if line.strip()
    }
    assert " 5 ms " in rows["batch=20"] and "sample " in rows["run"]
    assert "unclear" in rows["wild"] and "±" not in rows["wild"]


def test_markdown_keeps_code_as_code_and_the_rest_as_text():
    assert markdown.prose("At `a <b> @c`, *x* ` y") == r"At `a <b> @c`, \*x\* \` y"
