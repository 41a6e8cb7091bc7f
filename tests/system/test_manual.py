"""The manual's commands run, made small, on Tessera as its package installs it."""

import json
import os
import re
import sys
import tarfile

import bert_reference
import pipelines
import pytest
import reference
from product import ROOT, Run, build_folder, execute, tessera
from test_chat import CHATML, make_tokenizer

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODELS = ["Qwen/Qwen2.5-1.5B", "Qwen/Qwen2.5-1.5B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"]
SMALLER = {
    r"^(hf download|scripts/).*": "",
    r"llama3-1b": "tiny\nmodel-set: [vocab_size=2000, num_hidden_layers=1]",
    r"(model bert-base)": r"\1 --model-set hidden_size=24 --model-set num_hidden_layers=1",
    r"tokenizer google-bert/\S+": "tokenizer wordpiece/tokenizer.json --model-set vocab_size=2000",
    r"steps \d{4} --warmup-steps \d+": "steps 6 --warmup-steps 1",
    r"(seq-len:? )\d{4}": r"\g<1>48",
    r"(global-batch:? )\d{2,}": r"\g<1>4",
    r"(tokens:? )(\d)0B": r"\1\2.5k",
    r"(nproc|ranks) 8": r"\1 2",
    r"openai-community/gpt2": MODELS[0],
    r"keep-layers \S+": "keep-layers 0,2",
    r"stop-after 20": "stop-after 3",
    r"do_sample=False": "do_sample=False, max_new_tokens=8",
    r"^python ": f"{sys.executable} ",
    r"tessera generate": "tessera generate --max-new-tokens 8",
}


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    with build_folder() as build:
        execute(["cpack", "-B", folder], cwd=build)
    execute(["dpkg-deb", "--extract", *folder.glob("*.deb"), folder / "root"])
    return folder


@pytest.fixture
def follow(packages, tmp_path):
    """Runs a page's commands among the files that the pages speak of."""
    (tmp_path / "corpus").mkdir()
    texts = [f"Text {i} says that {i} and {i} make {2 * i}." for i in range(700)]
    (tmp_path / "corpus/a.jsonl").write_text("\n".join(json.dumps({"text": t}) for t in texts))
    pipelines.save(tmp_path / "tokenizer.json", "llama3")
    chats = [[("user", f"{i} + {i}?"), ("assistant", f"{2 * i}.")] for i in range(40)]
    rows = [{"messages": [{"role": r, "content": c} for r, c in chat]} for chat in chats]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    rows = [{"prompt": f"{i} + {i}?", "chosen": f" {2 * i}.", "rejected": " 1."} for i in range(20)]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for name in MODELS:
        cached = tmp_path / f"hub/models--{name.replace('/', '--')}"
        shape = {"model_type": "qwen2", "vocab_size": 2000, "max_position_embeddings": 64}
        make_tokenizer(reference.make_model(cached / "snapshots/abc", **shape), CHATML)
        (cached / "refs").mkdir()
        (cached / "refs/main").write_text("abc")

    def run(page, first_blocks=None):
        blocks = re.findall(r"```sh\n(?!#!)(.*?)```", (ROOT / page).read_text(), re.DOTALL)
        script = "".join(blocks[:first_blocks])
        for pattern, replacement in SMALLER.items():
            script = re.sub(pattern, replacement, script, flags=re.MULTILINE)
        env = {"PATH": f"{packages}/root/usr/bin:{os.environ['PATH']}", "HF_HOME": tmp_path}
        env |= {"HF_HUB_CACHE": tmp_path / "hub", "CUDA_VISIBLE_DEVICES": ""}
        return execute(["bash", "-euc", script], env=env, cwd=tmp_path)

    return run


def test_the_readme(follow, tmp_path):
    assert "Once upon a time" in follow("README.md").stdout
    assert reference.load(tmp_path / "my-model").config.model_type == "qwen2"


def test_the_pretraining_guide(follow, tmp_path):
    follow("docs/pretraining.md")
    last = Run(tmp_path / "run").metrics()[-1]
    assert last["tokens"] >= 4500
    assert last["eval_loss"] < 0.6 * Run(tmp_path / "run").column("loss")[0]
    reference.load(tmp_path / "my-model")


def test_the_finetuning_guide(follow, tmp_path):
    assert re.search(r"assistant\n⟦\d+\.<\|im_end\|>⟧", follow("docs/finetuning.md").stdout)
    assert "chat_template" in str([*(tmp_path / "tuned-model").iterdir()])
    assert (tmp_path / "my-adapter/adapter_config.json").exists()


def test_the_bert_guide(follow, tmp_path):
    pipelines.save(tmp_path / "wordpiece/tokenizer.json", "bert")
    follow("docs/bert.md", first_blocks=1)
    first, second = (
        Run(tmp_path / phase).column("masked_lm_loss") for phase in ("phase1", "phase2")
    )
    assert second[0] < first[0]
    assert bert_reference.load(tmp_path / "my-bert").config.architectures == ["BertForPreTraining"]


def test_the_preference_guide(follow, tmp_path):
    assert "reward margin" in follow("docs/preferences.md").stdout
    reference.load(tmp_path / "preferred-model")


def test_the_distillation_guide(follow, tmp_path):
    assert "perplexity" in follow("docs/distillation.md").stdout
    assert min(Run(tmp_path / "student").column("teacher_kl")) > 0
    assert reference.load(tmp_path / "my-distilgpt2").config.num_hidden_layers == 2


def test_the_compression_guide(follow, tmp_path):
    rounded, trained = map(
        float, re.findall(r"^loss (\S+)", follow("docs/compression.md").stdout, re.MULTILINE)
    )
    assert trained < rounded
    assert "pack-quantized" in (tmp_path / "my-small-model/config.json").read_text()


def test_the_token_dropping_page(follow, tmp_path):
    follow("docs/token-dropping.md")
    kept = Run(tmp_path / "run").column("kept_tokens")
    assert (kept[0], kept[19], kept[20]) == (32, 123, 128)


def test_the_preemption_guide(follow, tmp_path):
    assert "status 75" in follow("docs/launch.md").stdout
    first, second = Run(tmp_path / "trial").steps()
    assert second == first + 10


def test_both_packages_hold_the_same_and_the_deb_names_its_libraries(packages):
    installed = {str(p.relative_to(packages / "root/usr")) for p in packages.glob("root/usr/**/*")}
    with tarfile.open(*packages.glob("*.tar.gz")) as archive:
        assert {name.partition("/")[2] for name in archive.getnames()} - {""} == installed
    assert {"bin/tessera", "share/doc/tessera/LICENSE"} <= installed
    assert "libhdf5" in execute(["dpkg-deb", "--field", *packages.glob("*.deb"), "Depends"]).stdout


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("e", ["eval", "export"]),
        ("train --save-e", ["--save-every", "--save-every-minutes"]),
        ("train --schedule c", ["constant", "cosine"]),
        ("export --out c", []),
    ],
)
def test_bash_completes_commands_flags_and_choices(packages, typed, offered):
    script = f"""source share/bash-completion/completions/tessera
        COMP_WORDS=(bin/tessera {typed}) COMP_CWORD={len(typed.split())}
        _tessera && echo "${{COMPREPLY[@]}}" """
    assert execute(["bash", "-c", script], cwd=packages / "root/usr").stdout.split() == offered


def test_the_options_page_is_what_the_table_gives():
    page = execute([ROOT / "scripts/options-page.py"]).stdout
    assert page == (ROOT / "docs/options.md").read_text()
    assert all(
        f"`{flag}" in page for flag in re.findall(r"--[\w-]+", tessera("train", "-h").stdout)
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, section in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        titles = re.findall(r"^#+ (.*)", (page.parent / (target or page.name)).read_text(), re.M)
        anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
        assert section in ["", *anchors], (target, section)
