"""`plan --gpu` and `plan --search`, and what `train` makes of `auto`."""

import itertools
import json
import re
import shlex

import pytest
from product import BUILD, ROOT, Run, execute, refusal, report, tessera, warnings

GIB = 2**30
HOST = 2048 * GIB  # of eight H100s
LLAMA_70B = {"model": "llama3.1-70b", "device_memory": "79GiB"}
FLAGS = {
    "pipeline": "pipeline_parallel",
    "chunks": "pipeline_chunks",
    "shard": "shard",
    "context": "context_parallel",
    "tensor": "tensor_parallel",
    "micro_batch": "micro_batch",
    "recompute": "recompute",
    "offload": "offload",
}


def layout(plan):
    return {key: plan[key] for key in (*FLAGS, "reshard_after_forward")}


def attempt(*words, **flags):
    """A plan whether or not it fits, with what it said."""
    result = tessera("plan", *words, json=True, status=None, **flags)
    assert result.returncode in (0, 2), result.stderr
    return json.loads(result.stdout), result.stderr


def suggested_plans(message, **flags):
    """The plan of each remedy in a refusal, with its words."""
    for remedy in message.strip().partition("It would fit with ")[2].split(", or "):
        words = re.sub(r"^(\d+) ranks( and)?", r"--ranks \1", remedy).split()
        kept = {k: v for k, v in flags.items() if "--" + k.replace("_", "-") not in words}
        yield remedy, report("plan", *words, **kept)


def test_the_estimate_adds_up_and_gives_the_runs_duration():
    size = {"model": "llama3-8b", "ranks": 16, "seq_len": 4096, "global_batch": 64}
    size |= {"pipeline_parallel": 2, "gpu": "h100"}
    plan = report("plan", steps=1000, **size)
    parts = [plan[f"{part}_seconds"] for part in ("compute", "traffic", "bubble")]
    assert min(parts) > 0
    assert plan["step_seconds"] == pytest.approx(sum(parts))
    assert plan["tokens_per_second"] == pytest.approx(64 * 4096 / plan["step_seconds"])
    assert plan["run_seconds"] == pytest.approx(1000 * plan["step_seconds"])
    assert 0.2 < plan["mfu"] < 0.7
    assert report("plan", **size)["run_seconds"] is None
    text = tessera("plan", steps=1000, **size).stdout
    for words in ("an estimate", "compute", "exposed traffic", "bubble", "tokens/s", "MFU", "run"):
        assert words in text
    assert "--search" in text


def test_a_gpus_name_sets_the_limits_of_memory_and_flags_overrule_them():
    size = {"model": "llama3-8b", "ranks": 2, "seq_len": 1024, "optimizer_state": "bf16"}
    assert "has 44.0 GiB" in refusal("plan", gpu="l40s", **size)
    assert report("plan", gpu="l40s", device_memory="79GiB", **size)["fits"]
    steps = [report("plan", gpu=gpu, **size)["step_seconds"] for gpu in ("b200", "h100", "a100")]
    assert steps == sorted(steps)
    assert "--device cpu" in refusal("plan", gpu="h100", device="cpu", **size)


@pytest.mark.simulator
def test_a_plan_for_gpus_has_the_memory_that_the_cuda_back_end_then_takes(new_run):
    run = new_run(device="sim", precision="bf16", steps=1, micro_batch=2).train()
    flags = {key: run.options[key] for key in ("model", "seq_len", "global_batch", "precision")}
    plan = report("plan", gpu="h100", micro_batch=2, **flags)
    assert run.column("device_bytes") == [plan["device_bytes"]]


@pytest.mark.sampled(1, core=lambda ranks: ranks == 8)
@pytest.mark.parametrize("ranks", [8, 16, 32])
def test_70b_at_131072_tokens_is_shown_how_to_fit(ranks):
    size = LLAMA_70B | {"ranks": ranks, "seq_len": 131072}
    plan, message = attempt(**size)
    assert not plan["fits"]
    assert plan["recommended"]["fits"]
    remedies = list(suggested_plans(message, **size))
    assert any("ranks" not in remedy and "bf16" not in remedy for remedy, _ in remedies)
    assert report("plan", search=True, **size)["fits"]


def test_8b_at_131072_tokens_fits_eight_h100s_without_offload():
    size = {"model": "llama3.1-8b", "ranks": 8, "seq_len": 131072, "gpu": "h100"}
    assert report("plan", search=True, offload="none", **size)["device_bytes"] < 79 * GIB
    assert report("plan", context_parallel=8, **size)["offload"] == "none"


def test_70b_on_64_ranks_is_not_given_twice_the_traffic_with_nothing_to_spare():
    size = LLAMA_70B | {"ranks": 64, "seq_len": 8192, "global_batch": 128}
    plan, best = report("plan", **size), report("plan", search=True, **size)
    (poor,) = [row for row in plan["meshes"] if (row["shard"], row["tensor"]) == (32, 1)]
    assert poor["fits"]
    assert poor["device_bytes"] > 77.5 * GIB
    assert plan["bytes_sent"]["shard"] < 0.6 * poor["bytes_sent"]["shard"]
    for chosen in (plan, plan["recommended"], best):
        assert chosen["device_bytes"] < 76.5 * GIB
        assert chosen["step_seconds"] < poor["step_seconds"]


@pytest.mark.sampled(1, core=lambda offload: offload is None)
@pytest.mark.parametrize("offload", [None, "all"])
def test_no_suggestion_offloads_more_than_a_host_has(offload):
    size = LLAMA_70B | {"ranks": 8, "seq_len": 8192, "offload": offload}
    plan, message = attempt(**size)
    plans = [plan["recommended"], report("plan", search=True, **size)]
    plans += [each for _, each in suggested_plans(message, **size)]
    assert all(8 * each["host_bytes"] <= HOST for each in plans)
    assert (
        "--offload"
        not in refusal("plan", host_memory="8GiB", **size | {"offload": None}).partition("ranks")[0]
    )


def test_no_rank_is_left_without_data_where_a_mesh_can_give_it_some():
    size = LLAMA_70B | {"ranks": 64, "seq_len": 8192, "global_batch": 32}
    plan, log = attempt(**size)
    assert plan["idle_ranks"] == 32
    remedy = re.search(r"32 of the 64 ranks get no data.* work with (.*)", log)[1].split()
    for chosen in (
        plan["recommended"],
        report("plan", search=True, **size),
        report("plan", *remedy, **size),
    ):
        assert chosen["replicate"] * chosen["shard"] <= 32
    few = report("plan", model="llama3-1b", ranks=64, global_batch=1, gpu="h100")
    assert few["recommended"]["replicate"] * few["recommended"]["shard"] == 1


def test_the_warning_of_idle_ranks_names_flags_that_end_it(new_run):
    run = new_run(nproc=2, global_batch=1, steps=1).train()
    (line,) = warnings(run.log)
    flags = dict(re.findall(r"--(\S+) (\S+)", line.partition("work with ")[2]))
    assert flags
    assert not warnings(new_run(nproc=2, global_batch=1, steps=1, **flags).train().log)


SMALL = {"model": "llama3-1b", "model_set": "num_hidden_layers=4", "gpu": "h100"}
SMALL |= {"ranks": 4, "ranks_per_node": 2, "seq_len": 8192, "global_batch": 2}


@pytest.fixture(scope="module")
def every_layout():
    """Without a limit on memory. One call lists every count of tensor and shard ranks."""
    meshes = [(1, 1, 1), (2, 1, 1), (4, 1, 1), (1, 4, 1), *itertools.product((1, 2), [2], (1, 2))]
    names = ("micro_batch", "recompute", "offload", "reshard_after_forward")
    choices = [(1, 2), ("none", "selective", "full"), ("none", "activations", "optimizer", "all")]
    rows = []
    for mesh, values in itertools.product(meshes, itertools.product(*choices, ("on", "off"))):
        axes = zip(("context_parallel", "pipeline_parallel", "pipeline_chunks"), mesh, strict=True)
        flags = dict(axes) | dict(zip(names, values, strict=True))
        rows += report("plan", save_mode="sync", **SMALL, **flags)["meshes"]
    return rows


def score(row, limit):
    """The seconds with the surcharges that docs/planning.md lists."""
    copy = row["shard"] * row["context"] * row["tensor"]
    axes = sum(row[axis] > 1 for axis in ("tensor", "context", "pipeline", "chunks"))
    axes += row["shard"] > 1 and copy > SMALL["ranks_per_node"]
    repeats = ("none", "selective", "full").index(row["recompute"])
    repeats += row["pipeline"] > 1 and copy > row["tensor"] and row["reshard_after_forward"]
    percent = 0.2 * axes + 0.5 * repeats + 5 * {"none": 0, "all": 2}.get(row["offload"], 1)
    percent += 0.4 * row["device_bytes"] / (79 * GIB) + 3 * (row["device_bytes"] > limit * 31 / 32)
    return row["idle_ranks"] > 0, row["step_seconds"] * (1 + percent / 100)


def test_the_search_ranks_as_trying_every_layout_does(every_layout):
    sizes = sorted(row["device_bytes"] for row in every_layout)
    winners = set()
    for share in (0, 0.02, 0.1, 0.25, 0.5, 1):
        limit = sizes[int(share * (len(sizes) - 1))]
        best = {}
        for row in every_layout:
            mesh = tuple(row[axis] for axis in ("pipeline", "shard", "context", "tensor"))
            if row["device_bytes"] <= limit:
                best[mesh] = min(best.get(mesh, (2, 0)), score(row, limit))
        plan = report("plan", search=True, device_memory=limit, **SMALL)
        assert [score(row, limit) for row in plan["meshes"]] == sorted(best.values())[:5]
        assert plan["step_seconds"] == plan["recommended"]["step_seconds"]
        assert plan["recommended"] == plan["meshes"][0]
        winners.add(str(layout(plan)))
    assert len(winners) >= 3
    assert "misses by 1 byte" in refusal("plan", search=True, device_memory=sizes[0] - 1, **SMALL)


@pytest.mark.parametrize(
    "given",
    [
        {"chunks": 2},
        {"tensor": 1, "context": 1},
        {"shard": 1, "recompute": "full", "offload": "all"},
    ],
    ids=str,
)
def test_the_search_keeps_what_was_given(given):
    plan = report("plan", search=True, **SMALL, **{FLAGS[key]: given[key] for key in given})
    assert all(row | given == row for row in plan["meshes"])


def test_the_search_never_changes_the_mathematics():
    size = {"model": "llama3-8b", "gpu": "h100", "host_memory": "8GiB", "search": True}
    plan, message = attempt(**size)
    assert (plan["fits"], plan["recommended"], plan.get("command")) == (False, None, None)
    assert "--optimizer-state bf16" in message


def test_plan_takes_the_printed_command_and_lays_it_out_alike():
    cluster = {"ranks": 32, "gpu": "h100"}
    best = report(
        "plan", model="qwen3-30b-a3b", search=True, lr="1e-4", deterministic=True, **cluster
    )
    words = shlex.split(best["command"])
    assert words[:2] == ["tessera", "train"]
    assert " --lr 1e-4 --deterministic " in best["command"]
    again = report("plan", *words[2:], **cluster)
    for key in (*layout(best), "expert", "device_bytes", "host_bytes", "step_seconds"):
        assert again[key] == best[key], key


def test_the_printed_command_runs_in_a_shell_as_planned(new_run, one_rank, tmp_path):
    options = new_run().options | {"out": tmp_path / "a user's run", "micro_batch": None}
    flags = options | {"ranks": 4, "search": True, "pipeline_parallel": 2}
    best, command = report("plan", **flags), tessera("plan", **flags).stdout.splitlines()[-1]
    assert command == best["command"]
    execute(["sh", "-c", f"{BUILD}/{command}"])
    run = Run(options["out"])
    saved = json.loads((run.checkpoint() / "manifest.json").read_text())["settings"]
    assert {key: saved[flag.replace("_", "-")] for key, flag in FLAGS.items()} == {
        key: best[key] for key in FLAGS
    }
    assert run.column("device_bytes")[0] == best["device_bytes"]
    for key in ("loss", "grad_norm"):
        assert run.column(key) == pytest.approx(one_rank.column(key), 2e-4)


def test_the_printed_command_leaves_the_sizes_that_train_fits_to_a_small_set():
    command = report("plan", model="tiny", ranks=2, search=True, gpu="h100")["command"]
    assert "--seq-len" not in command
    assert "--global-batch" not in command


def test_the_printed_command_keeps_the_ranks_of_a_host():
    best = report("plan", model="llama3-8b", ranks=16, nproc=4, gpu="h100", search=True)
    assert " --nproc 4 " in best["command"]


def test_what_only_plan_takes_is_named_before_train_refuses_it(tmp_path):
    config = tmp_path / "job.yaml"
    config.write_text("model: tiny\nranks: 2\ngpu: h100\n")
    log = tessera("plan", config=config, search=True).stderr
    assert all(f"refuses the line '{name}'" in log for name in ("ranks", "gpu"))
    assert "`tessera plan` has it" in refusal("train", gpu="h100")


AUTO = {f"{axis}_parallel": "auto" for axis in ("tensor", "context", "pipeline", "expert")}
AUTO |= {"pipeline_chunks": "auto", "nproc": 2}


def mesh_of(log):
    return re.search(r"layout: (.*)", log)[1]


def test_train_takes_the_mesh_that_plan_gives_for_auto_and_keeps_it_on_resuming(new_run):
    """The first launch has too little memory for the mesh that the second would choose."""
    size = {"global_batch": 2, "steps": 4}
    flags = {key: new_run().options[key] for key in ("model", "seq_len", "precision", "device")}
    roomy = report("plan", **flags, **size, **AUTO)
    lean = {"nproc": 2, "tensor_parallel": 2, "recompute": "full", "micro_batch": 1}
    limit = report("plan", **flags, **size, **lean)["device_bytes"]
    tight = report("plan", device_memory=limit, **flags, **size, **AUTO)
    assert any(tight[axis] != roomy[axis] for axis in ("tensor", "context", "pipeline"))
    whole = new_run(**size, **{flag: tight[key] for key, flag in FLAGS.items()}, nproc=2).train()
    run = new_run(**size, **AUTO).train(device_memory=limit, stop_after=2)
    assert mesh_of(run.log) == mesh_of(whole.log) == mesh_of(run.train().log)
    assert run.history() == whole.history()
    assert run.shard_digests() == whole.shard_digests()


def test_eval_takes_auto_too(job):
    flags = {"model": job["model"], "data": job["data"], "seq_len": 24, "precision": "fp32"}
    wanted = report("eval", device="cpu", **flags)
    assert report("eval", device="cpu", **flags, **AUTO) == pytest.approx(wanted, 1e-5)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"pipeline_parallel": 3}, "number of ranks, which is 8; valid values: 1, 2, 4"),
        ({"pipeline_parallel": 8}, "more stages than the model's 4 layers; valid values: 1, 2, 4"),
        ({"pipeline_parallel": 2, "pipeline_chunks": 3}, "4 layers; valid values: 1, 2"),
        ({"pipeline_chunks": 2}, "no effect without a pipeline"),
        ({"context_parallel": 8, "tensor_parallel": 2}, "which is 8; valid values: 1, 2, 4"),
        ({"context_parallel": 8, "seq_len": 4}, "too short to share among 8 context"),
        ({"context_parallel": 8, "seq_len": 32, "seq_len_ramp_steps": 4}, "--seq-len-ramp-from"),
        ({"pipeline_parallel": 2, "expert_parallel": 8}, "of a stage, which is 4; valid values"),
        ({"tensor_parallel": "auto", "shard": 3}, "valid values: 1, 2, 4, 8"),
    ],
    ids=str,
)
def test_an_impossible_mesh_is_refused_with_the_values_that_work(flags, words):
    assert words in refusal("plan", model="tiny-moe", ranks=8, **flags)


@pytest.mark.sampled(1, core=lambda model: model == "llama3.1-8b")
@pytest.mark.parametrize("model", ["llama3.1-8b", "llama3.1-70b", "llama3.1-405b"])
def test_the_manuals_plans_are_what_the_search_gives(model):
    table = execute([ROOT / "scripts/sizing-table.py", model]).stdout
    rows = table.split("\n", 2)[2]
    assert rows.count("\n") >= 4
    assert rows in (ROOT / "docs/performance.md").read_text()
