"""--profile: the trace, the NVTX ranges and the range that Nsight captures."""

import json
import re
from collections import defaultdict
from statistics import fmean

import pytest
import reference
from product import BUILD, execute


def read_rows(path):
    """(rank, stream) -> spans as (start, end, name), in nanoseconds, outer ones first."""
    events = json.loads(path.read_text())["traceEvents"]
    names = {(e["name"], e["pid"], e["tid"]): e["args"]["name"] for e in events if e["ph"] == "M"}
    rows = defaultdict(list)
    for event in (event for event in events if event["ph"] == "X"):
        rank = int(names["process_name", event["pid"], 1].split()[1])
        start, length = round(event["ts"] * 1e3), round(event["dur"] * 1e3)
        assert min(start, length) >= 0
        row = rank, names["thread_name", event["pid"], event["tid"]]
        rows[row].append((start, start + length, event["name"]))
    return {row: sorted(spans, key=lambda s: (s[0], -s[1])) for row, spans in rows.items()}


def assert_nested(spans):
    ends = []
    for start, end, name in spans:
        ends = [outer for outer in ends if outer > start]
        assert all(end <= outer for outer in ends), name
        ends.append(end)


def named(spans, text):
    return [span for span in spans if span[2].startswith(text)]


@pytest.mark.sanitize
@pytest.mark.parametrize("device", ["cpu", pytest.param("sim", marks=pytest.mark.simulator)])
def test_the_trace_has_those_steps_of_every_rank_and_stream(new_run, device):
    size = {"steps": 5, "seq_len": 8, "micro_batch": 2}
    run = new_run(device=device, nproc=2, offload="all", profile="2:3", **size).train()
    (path,) = (run.folder / "profile").iterdir()
    assert path.name == "steps-2-3.json"
    assert str(path) in run.log
    assert "bubble" not in run.log + str(run.metrics())
    rows = read_rows(path)
    streams = ("compute", "gather", "reduce", "upload", "download", "host")
    assert set(rows) == {(rank, stream) for rank in (0, 1) for stream in streams}
    for spans in rows.values():
        assert_nested(spans)
    for rank in (0, 1):
        for row in ("compute", "host"):
            assert [name for _, _, name in named(rows[rank, row], "step")] == ["step 2", "step 3"]
            # Two steps of two micro-batches, forward and backward.
            assert len(named(rows[rank, row], "block 2")) == 8
        assert named(rows[rank, "gather"], "all-gather")
        assert named(rows[rank, "reduce"], "reduce-scatter")
        # The streams share a clock: no block starts before its weights have come.
        assert rows[rank, "gather"][0][1] <= named(rows[rank, "compute"], "block 0")[0][0]

    line = run.metrics()[1]
    loads = named(rows[line["slowest_rank"], "compute"], "data")[:2]
    traced = sum(end - start for start, end, _ in loads) / 1e9
    assert traced == pytest.approx(line["data_seconds"], abs=1e-8)


def test_a_pipelines_profile_shows_its_bubble_and_whose_each_pass_is(new_run, tmp_path):
    model = reference.make_model(tmp_path / "model", num_hidden_layers=4)
    layout = {"nproc": 2, "pipeline_parallel": 2, "pipeline_chunks": 2, "micro_batch": 1}
    run = new_run(**layout, model=model, global_batch=3, steps=3, seq_len=8, profile="2").train()
    rows = read_rows(run.folder / "profile/steps-2-2.json")
    bubbles = []
    for rank in (0, 1):
        spans = rows[rank, "compute"]
        assert_nested(spans)
        names = [name for _, _, name in spans]
        passes = [names[i - 2 : i + 1] for i, name in enumerate(names) if name.endswith("ward")]
        assert sorted(passes) == [
            [f"micro-batch {micro_batch}", f"chunk {chunk}", direction]
            for micro_batch in range(3)
            for chunk in range(2)
            for direction in ("backward", "forward")
        ]
        for row in ("stages forward", "stages backward"):
            assert {name for _, _, name in rows[rank, row]} == {"send", "receive"}
        waits = named(spans, "wait for a stage") + named(spans, "wait for all stages")
        bubbles.append(sum(end - start for start, end, _ in waits) / 1e9)

    line = run.metrics()[1]
    assert line["bubble_seconds"] == pytest.approx(bubbles[line["slowest_rank"]], abs=1e-7)
    logged = re.search(r"bubble took (.+)% of those steps .* and (.+)% on average", run.log)
    shares = [
        100 * each / line["step_seconds"] for each in (line["bubble_seconds"], fmean(bubbles))
    ]
    assert list(map(float, logged.groups())) == pytest.approx(shares, abs=0.06)


def test_a_step_of_more_spans_than_there_are_events_is_timed_whole(new_run):
    run = new_run(profile="1", global_batch=150, micro_batch=1, seq_len=2).train(stop_after=1)
    spans = read_rows(run.folder / "profile/steps-1-1.json")[0, "compute"]
    assert len(named(spans, "forward")) == 150
    assert_nested(spans)
    passes = named(spans, "forward") + named(spans, "backward")
    (line,) = run.metrics()
    traced = sum(end - start for start, end, _ in passes) / 1e9
    assert traced == pytest.approx(line["forward_seconds"] + line["backward_seconds"], abs=1e-6)


def test_a_launch_traces_the_part_of_the_range_that_it_runs(new_run):
    run = new_run(profile="3:8").train(stop_after=5).train()
    traces = {path.name: read_rows(path) for path in (run.folder / "profile").iterdir()}
    counts = {name: len(named(rows[0, "compute"], "step")) for name, rows in traces.items()}
    assert counts == {"steps-3-5.json": 3, "steps-6-8.json": 3}


def test_a_trace_that_cannot_be_written_is_a_warning(new_run):
    run = new_run(nproc=2, profile="1", steps=3)
    run.folder.mkdir()
    (run.folder / "profile").touch()
    assert run.train().log.count("warning: there is no profile") == 1
    assert run.status()["state"] == "finished"


@pytest.mark.parametrize("text", ["0:2", "3:2", "2:", "-1:4", "a:b", "2:3:4", "13:14"])
def test_a_bad_range_is_refused(new_run, text):
    message = new_run(profile=text).refusal()
    assert "--profile" in message
    assert text in message


@pytest.mark.simulator
def test_a_profiler_sees_balanced_ranges_and_the_capture_around_the_steps(new_run):
    run = new_run(device="sim", steps=5, seq_len=4, profile="2:2")
    tool = {"NVTX_INJECTION64_PATH": BUILD / "libnvtx_listener.so"}
    calls = execute(run.command(), env=tool).stdout.splitlines()
    assert calls.count("pop") == sum(call.startswith("push") for call in calls)
    assert {"push forward", "push backward", "push block 0", "push optimizer"} <= set(calls)
    order = ["push step 1", "mark cudaProfilerStart", "push step 2", "mark cudaProfilerStop"]
    assert [call for call in calls if call in order] == order
    assert calls.index("mark cudaProfilerStop") < calls.index("push step 5")


@pytest.mark.simulator
def test_a_profiler_that_refuses_is_a_warning(new_run):
    run = new_run(device="sim", steps=3, seq_len=4, profile="2")
    run.train(env={"TESSERA_SIM_FAIL": "cudaProfilerStart"})
    assert "warning: marking the capture" in run.log
    assert (run.folder / "profile/steps-2-2.json").exists()
