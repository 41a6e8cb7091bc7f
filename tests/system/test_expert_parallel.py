"""Experts that are divided among ranks train as in transformers, whatever the routing."""

import functools
import itertools
import re
import shutil
import signal

import expert_reference
import families
import numpy as np
import pytest
import reference
import torch
from bounds import assert_losses_follow_in_bf16
from expert_reference import assert_routes_alike
from product import (
    assert_follows,
    assert_identical,
    errors,
    refusal,
    report,
    tessera,
    wait_for,
)
from simulated import EXCHANGE, Watched, planted

EXPERTS, SPARSE_LAYERS = 12, 2
MODEL = {"model_type": "qwen2_moe", "vocab_size": 131, "hidden_size": 64, "intermediate_size": 37}
MODEL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
MODEL |= {"num_hidden_layers": 3, "mlp_only_layers": [1], "shared_expert_intermediate_size": 27}
MODEL |= {"num_experts": EXPERTS, "num_experts_per_tok": 3, "moe_intermediate_size": 21}
MODEL |= {"router_aux_loss_coef": 0.7}
# What changes in the model, and the experts that its routers favour (1) or shun (-1). Those that
# are favoured are on one rank, which so gets far more rows than it keeps for the backward pass.
ROUTINGS = {
    "mixed": ({}, {}),
    "idle experts": ({}, {0: -1, 7: -1, 11: -1}),
    "one rank": ({}, {3: 1, 4: 1, 5: 1}),
    "one expert": ({"num_experts_per_tok": 1}, {7: 1}),
    "even": ({"num_experts": 4, "num_experts_per_tok": 4}, {}),
}
PLANNED = ("model", "seq_len", "global_batch", "precision", "device", "threads")
# Streams count from compute, and the exchange's is the sixth. See tests/sim/README.md.
STARVED_COMPUTE, STARVED_EXCHANGE, HASTY_EXCHANGE = 1, 16, 17


def mesh(ranks, expert, **more):
    return {"nproc": ranks, "expert_parallel": expert} | more


def steer(folder, leanings):
    """Gives every token one large feature, on which the routers then act."""
    model = reference.load(folder)
    with torch.no_grad():
        model.get_input_embeddings().weight[:, 0] = 12
        for name, router in model.named_parameters():
            if name.endswith("mlp.gate.weight"):
                for expert, leaning in leanings.items():
                    router[expert, 0] = leaning
    model.save_pretrained(folder)


@pytest.fixture(scope="module")
def routed(job, tmp_path_factory):
    @functools.cache
    def case_of(routing):
        changes, leanings = ROUTINGS[routing]
        case = families.Case("qwen2_moe", job, tmp_path_factory.mktemp("divided"), MODEL | changes)
        case.options["seq_len"] = 20
        if leanings:
            steer(case.model, leanings)
        return case

    return case_of


LAYOUTS = [
    mesh(1, 1),
    mesh(2, 2),
    mesh(4, 4, micro_batch=1),  # three ranks have no row in the second micro-batch
    mesh(4, 2, tensor_parallel=2, recompute="full"),  # the experts share the others' groups
    mesh(4, 4, tensor_parallel=2, recompute="selective"),
    mesh(4, 2, tensor_parallel=4, offload="all", offload_horizon=1),
    mesh(4, 2, micro_batch=1, reshard_after_forward="off"),
    mesh(4, 2, shard=2, micro_batch=1),
    mesh(6, 3, tensor_parallel=2),  # a tensor group lies across two expert groups
    mesh(8, 2, shard=4, micro_batch=1),
]


@pytest.mark.sampled(
    2, core=lambda routing, layout: layout in LAYOUTS[: 8 if routing == "mixed" else 3]
)
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("routing", ["mixed", "idle experts", "one rank", "one expert"])
def test_any_routing_on_any_mesh_follows_transformers(routed, routing, layout):
    case = routed(routing)
    run = case.run(**layout).train()
    assert_routes_alike(run, case.wanted)
    idle = {"mixed": 0, "idle experts": 3, "one rank": EXPERTS - 3, "one expert": EXPERTS - 1}
    assert min(run.column("idle_experts")) >= SPARSE_LAYERS * idle[routing]


@pytest.mark.parametrize(
    "routing", [pytest.param("mixed", marks=pytest.mark.sanitize), "idle experts", "one expert"]
)
def test_a_run_moves_between_meshes_and_exports_what_transformers_reaches(
    routed, routing, tmp_path
):
    case = routed(routing)
    run = case.run().train(stop_after=1, **mesh(4, 4))
    run.train(stop_after=1, nproc=3).train(stop_after=1, **mesh(3, 3))
    assert_routes_alike(run.train(**mesh(4, 2, tensor_parallel=4)), case.wanted)
    tessera("export", run.folder, out=tmp_path / "export", dtype="fp32")
    exported = reference.weights_of(reference.load(tmp_path / "export"))
    for name, weight in reference.weights_of(case.wanted.model).items():
        if ".experts." in name:
            update = np.linalg.norm(weight - case.wanted.start[name])
            assert np.linalg.norm(exported[name] - weight) < 1e-2 * update, name


@pytest.mark.parametrize(
    ("routing", "precision"),
    [("mixed", "bf16"), pytest.param("one rank", "fp32", marks=pytest.mark.sanitize)],
)
def test_recomputing_offloading_and_resuming_change_no_bit(routed, routing, precision):
    run = functools.partial(routed(routing).run, **mesh(2, 2, micro_batch=2, precision=precision))
    plain = run(recompute="none").train()
    assert_identical(run(recompute="selective").train(), plain)
    saving = run(recompute="full", offload="all", offload_horizon=1)
    assert_identical(saving.train(stop_after=2).train(), plain)


def test_eight_bytes_a_parameter_follow_transformers(routed):
    case = routed("even")  # where rounding cannot change a choice
    small = {"precision": "bf16", "optimizer_state": "bf16", "grad_dtype": "bf16"}
    assert_losses_follow_in_bf16(
        case.run(**mesh(4, 2, micro_batch=1), **small).train(), case.wanted
    )


TUNINGS = [
    {"freeze": "*.experts.*"},
    {"freeze": "*", "train_also": "*.2.mlp.experts.*"},
    {"lora_rank": 3, "lora_targets": "q_proj,gate_up_proj,down_proj", "frozen_dtype": "nf4"},
]


@pytest.mark.sampled(1, core=lambda tuning, frozen: frozen == "sharded" and "lora_rank" in tuning)
@pytest.mark.parametrize("frozen", ["gathered", "sharded"])
@pytest.mark.parametrize("tuning", TUNINGS, ids=str)
def test_frozen_and_adapted_experts_follow_one_rank(routed, tuning, frozen):
    run = functools.partial(routed("mixed").run, frozen_weights=frozen, **tuning)
    divided = run().train(stop_after=2, **mesh(4, 2)).train(**mesh(4, 4, tensor_parallel=2))
    assert_follows(divided, run().train())


COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
FAMILIES = {
    name: entry.config[key]
    for name, entry in families.GRID.items()
    for key in COUNTS
    if key in entry.config
}


@pytest.mark.sampled(1, core=lambda name, adapted: name == "gpt_oss" and not adapted)
@pytest.mark.parametrize("adapted", [False, True], ids=["whole", "lora"])
@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_divides_its_experts(grid_case, name, adapted):
    case = grid_case(name)
    ranks = next(n for n in itertools.count(2) if FAMILIES[name] % n == 0)
    layout = (
        mesh(4, 2, tensor_parallel=2, recompute="selective") if ranks == 2 else mesh(ranks, ranks)
    )
    run = case.run(adapter=case.adapter if adapted else None, **layout).train()
    assert_follows(run, case.wanted_with_adapter if adapted else case.wanted)


def test_statistics_count_each_value_once(routed):
    run = functools.partial(
        routed("idle experts").run, statistics="parameters,gradients,adam", steps=2
    )
    got, wanted = run(**mesh(4, 2, tensor_parallel=4)).train(), run().train()
    for key in ("param_norm", "zero_gradients", "adam_m_norm"):
        assert got.column(key) == pytest.approx(wanted.column(key), 1e-4)


@pytest.mark.parametrize("routing", ["mixed", "one rank"])
def test_eval_with_fewer_samples_than_ranks_counts_each_token_once(routed, routing, tmp_path):
    case, samples = routed(routing), 3
    flags = {key: case.options[key] for key in PLANNED if key != "global_batch"}
    tokens = np.load(case.options["data"])[: samples * flags["seq_len"] + 1]
    np.save(tmp_path / "tokens.npy", tokens)
    got = report("eval", data=tmp_path / "tokens.npy", **flags, **mesh(4, 4))
    model = reference.load(flags["model"])
    loss = reference.loss_of(model, tokens.astype(np.int64), range(samples), flags["seq_len"])
    assert (got["loss"], got["tokens"]) == (pytest.approx(loss.item(), 1e-5), len(tokens) - 1)


@pytest.mark.sampled(1, core=lambda layout: layout["nproc"] == 4)
@pytest.mark.parametrize(
    "layout",
    [
        mesh(4, 2, micro_batch=1, recompute="full"),
        mesh(4, 4, tensor_parallel=2, precision="bf16"),
        mesh(8, 2, shard=4, recompute="selective"),
        mesh(2, 2, freeze="*", train_also="*.2.mlp.*"),
        mesh(4, 2, pipeline_parallel=2, micro_batch=1, recompute="full"),
    ],
    ids=str,
)
def test_a_balanced_run_takes_and_sends_what_was_planned(routed, layout):
    run = routed("even").run(global_batch=8, steps=2, **layout).train()
    plan = report("plan", **{key: run.options[key] for key in PLANNED} | layout)
    assert plan["bytes_sent"]["expert"] > 0
    for axis, count in plan["bytes_sent"].items():
        assert run.column(f"{axis}_bytes") == [count] * 2, axis
    assert run.column("device_bytes") == [plan["device_bytes"]] * 2


def test_the_plan_holds_the_expert_group_and_does_not_grow_with_it(routed):
    plan = functools.partial(
        report, "plan", model=routed("mixed").options["model"], device="cpu", ranks=12
    )
    size = {"ranks_per_node": 2, "seq_len": 512, "micro_batch": 1}
    plans = {n: plan(expert_parallel=n, **size) for n in (1, 2, 3, 12)}
    assert [each["shard"] for each in plans.values()] == [2, 2, 3, 12]
    two, twelve = (plans[n]["device_bytes_by_purpose"]["activations"] for n in (2, 12))
    assert twelve == pytest.approx(two, 0.01)
    meshes = plans[1]["meshes"]
    assert {each["expert"] for each in meshes} == {1, 2, 3, 4, 6, 12}
    assert all(each["shard"] * each["tensor"] % each["expert"] == 0 for each in meshes)


def test_a_run_that_cannot_fit_is_told_to_divide_its_experts(routed):
    flags = {"model": routed("mixed").options["model"], "device": "cpu", "ranks": 4}
    flags |= {"model_set": "moe_intermediate_size=100000", "seq_len": 16, "global_batch": 4}
    limit = report("plan", expert_parallel=4, **flags)["device_bytes"]
    assert "with --expert-parallel 4" in refusal("plan", device_memory=limit, **flags)


@pytest.mark.parametrize(
    ("layout", "words"),
    [
        (mesh(10, 5), "12 experts and the number of ranks, which is 10; valid values: 1, 2"),
        (mesh(6, 4), "valid values: 1, 2, 3, 6"),
        (mesh(8, 4, shard=2), "a multiple of --expert-parallel 4; valid values: 4, 8"),
        (mesh(2, 2, model="tiny"), "the model has no experts"),
    ],
    ids=str,
)
def test_an_impossible_division_is_refused_before_loading(routed, layout, words, tmp_path):
    case = routed("mixed")
    model = shutil.copytree(case.options["model"], tmp_path / "model")
    (model / "model.safetensors").write_text("never read")
    flags = {"model": model} | layout
    assert words in case.run(**flags).refusal()
    assert words in refusal("plan", device="cpu", **flags)


@pytest.mark.parametrize(
    ("number", "statuses"), [(signal.SIGTERM, [75] * 3), (signal.SIGKILL, [1, -9, 1])]
)
def test_a_signal_to_one_rank_or_its_death_ends_all(routed, group, number, statuses):
    run = routed("one rank").run(steps=10**6, micro_batch=1, expert_parallel=3)
    group.start_ranks(run.command(), 3)
    wait_for(run.metrics)
    group[1].send_signal(number)
    assert group.statuses() == statuses
    if number == signal.SIGTERM:
        assert run.steps()[-1] == len(run.metrics())
    else:
        assert ["rank 1 on" in message for message in errors(group.log())] == [True]


@pytest.mark.simulator
@pytest.mark.sampled(1, core=lambda routing, layout: routing == "one rank" and layout["nproc"] == 2)
@pytest.mark.parametrize(
    "layout",
    [
        mesh(2, 2, micro_batch=2, offload="all", offload_horizon=1),
        mesh(4, 2, recompute="full"),
        mesh(4, 4, tensor_parallel=2),
    ],
    ids=str,
)
@pytest.mark.parametrize("routing", ["mixed", "one rank"])
def test_gpus_follow_transformers_in_any_order_of_streams(routed, routing, layout):
    case = routed(routing)
    run = functools.partial(case.run, device="sim", steps=3, seq_len=8, **layout)
    first = run().train(env=planted(order=STARVED_EXCHANGE))
    assert_routes_alike(first, expert_reference.train(first.options))
    assert_identical(run().train(env=planted(order=STARVED_COMPUTE)), first)
    assert_identical(run(cuda_graphs=True).train(env=planted(order=HASTY_EXCHANGE)), first)


@pytest.mark.simulator
def test_only_the_first_rows_out_and_the_last_back_have_no_matmul_beside_them(routed):
    run = routed("even").run(device="sim", steps=2, global_batch=2, recompute="none", **mesh(2, 2))
    step = Watched(run).last_step()
    matmuls = [work for work in step if "Matmul" in work.name]
    transfers = [work for work in step if work.stream == EXCHANGE and work.name == "ncclGroupEnd"]
    hidden = [any(map(work.runs_beside, matmuls)) for work in transfers]
    assert hidden == [False, True, True, True, True, False] * 2 * SPARSE_LAYERS


def test_where_more_ranks_alone_would_not_do_the_remedy_divides_the_experts_too():
    flags = {"model": "deepseek-v3", "device": "cpu", "precision": "bf16", "device_memory": "80GiB"}
    flags["model_set"] = "num_hidden_layers=8"
    message = refusal("plan", ranks=8, **flags)
    ranks, remedy = re.search(r"fit with (\d+) ranks and (.*--expert-parallel.*)", message).groups()
    assert report("plan", *remedy.split(), ranks=ranks, **flags)["fits"]
