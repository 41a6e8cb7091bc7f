"""The keys of axolotl and TRL get hints that name ours."""

import ast
import importlib.util
import re
from pathlib import Path

import pytest
import yaml
from product import errors, refusal, report, tessera

AXOLOTL = {
    "base_model": ("some/model", "--model"),
    "datasets": ([{"path": "some/data", "type": "alpaca"}], "--data"),
    "val_set_size": (0.05, "--split"),
    "output_dir": ("./out", "--out"),
    "adapter": ("qlora", "--lora-rank N with --frozen-dtype nf4"),
    "load_in_4bit": (True, "--frozen-dtype nf4"),
    "lora_r": (32, "--lora-rank"),
    "lora_target_linear": (True, "--lora-targets all-linear"),
    "lora_model_dir": (None, "--adapter"),
    "chat_template": ("tokenizer_default", "--chat-template auto"),
    "tokens": (["<|tool|>"], "--add-token"),
    "sequence_len": (4096, "--seq-len"),
    "sample_packing": (True, "--packing"),
    "gradient_accumulation_steps": (4, "--global-batch"),
    "num_epochs": (4, "--epochs"),
    "learning_rate": (2e-4, "--lr"),
    "warmup_ratio": (0.1, "--warmup-fraction"),
    "wandb_project": (None, "remove"),
    "no_such_key": (1, "no such option"),
}


def plan(tmp_path, settings, status=2, **flags):
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
    return tessera("plan", config=tmp_path / "run.yaml", status=status, **flags).stderr


def trl_keys():
    """From the installed source, which takes seconds to import."""
    root = Path(importlib.util.find_spec("trl").origin).parent
    nodes = [
        node
        for name in ("sft_config", "model_config")
        for node in ast.walk(ast.parse((root / f"trainer/{name}.py").read_text()))
    ]
    return {node.target.id for node in nodes if isinstance(node, ast.AnnAssign)}


@pytest.mark.sanitize
def test_one_message_names_every_key_of_an_axolotl_file(tmp_path):
    log = plan(tmp_path, {"seed": 1} | {key: value for key, (value, _) in AXOLOTL.items()})
    assert len(errors(log)) == 1
    hints = dict(re.findall(r"^  (\w+): (.*)", log, re.MULTILINE))
    assert hints.keys() == AXOLOTL.keys()
    for key, (_, words) in AXOLOTL.items():
        assert words in hints[key]


def test_every_key_of_trl_is_ours_or_has_a_hint_that_names_real_flags(tmp_path):
    keys, flags = trl_keys(), set(re.findall(r"^  (--[\w-]+)", tessera("train", "-h").stdout, re.M))
    assert len(keys) > 30
    log = plan(tmp_path, dict.fromkeys(keys))
    assert "no such option" not in log
    named = set(re.findall(r"\w+", " ".join(re.findall(r"^  (.*?):", log, re.MULTILINE))))
    assert named == {key for key in keys if "--" + key.replace("_", "-") not in flags}
    log += plan(tmp_path, {key: value for key, (value, _) in AXOLOTL.items()})
    assert set(re.findall(r"--[\w-]+", log)) - {"--help"} <= flags


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"learning_rate": 1e-4}, "use --lr"),
        ({"use_peft": True}, "use --lora-rank"),
        ({"expert_model_parallel_size": 8}, "use --expert-parallel"),
        ({"moe_aux_loss_coeff": 0.01}, "use --model-set router_aux_loss_coef=X, where"),
        ({"router_aux_loss_coef": 0.01}, "use --model-set router_aux_loss_coef=X"),
        ({"lora_target_parameters": "mlp.experts.down_proj"}, "use --lora-targets"),
        ({"adapter": "lora"}, "use --lora-rank"),
        ({"warmup_steps": 0.03}, "use --warmup-fraction"),
        ({"chat_template": "qwen3"}, "the model's own"),
    ],
    ids=str,
)
def test_a_flag_gets_the_hint_that_its_key_gets(tmp_path, flags, words):
    assert words in refusal("train", **flags)
    assert words in errors(plan(tmp_path, flags))[0]


def test_no_hint_names_a_flag_that_the_command_lacks():
    assert "use --seq-len" in refusal("eval", max_length=8)
    assert "--lr" not in refusal("eval", learning_rate=1e-4)


def test_the_keys_that_we_share_are_obeyed(tmp_path):
    shared = {"model": "tiny", "packing": True, "warmup_steps": 0.0, "tokens": "1M", "seed": 3}
    plan(tmp_path, shared | {"split": [9, 1], "weight_decay": 0.0}, status=0)
    flags = shared | {"packing": "on", "split": "9,1", "weight_decay": 0}
    gpu = {"gpu": "h100"}  # the CPU's times are measured, and so differ from call to call
    assert report("plan", config=tmp_path / "run.yaml", **gpu) == report("plan", **flags, **gpu)
    plan(tmp_path, shared | {"chat_template": "jinja"}, status=0, chat_template="auto")


@pytest.mark.sanitize
def test_a_file_with_too_many_keys_to_name_says_so(tmp_path):
    log = plan(tmp_path, {f"wandb_{'x' * 150}{i}": i for i in range(500)} | {"lora_r": 8})
    assert "and 496 more" in log
    assert "--lora-rank" in log
