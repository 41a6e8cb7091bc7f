"""Conversations get the ids of apply_chat_template, in prepare and in generate --chat."""

import json
import random

import pipelines
import pytest
import reference
import torch
from corpora import Bench, lines, masks, mutated
from product import Run, refusal, tessera
from transformers import PreTrainedTokenizerFast

FLAGS = {"precision": "fp32", "device": "cpu", "threads": 1}
ASK = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}" + ASK
)
TEMPLATES = {
    "chatml": CHATML,
    "default system": """
        {#- Tools are not reached. #}
        {%- if tools %}{{ tools | tojson(indent=2) }}
        {%- elif messages[0]["role"] != "system" %}
            {{- "<|im_start|>system\\nYou are Qwen, and it's fine.<|im_end|>\\n" }}
        {%- endif %}
        {%- for m in messages %}
            {%- if m.tool_calls is defined and m.tool_calls[0].name or m.role not in ['user',
                    'system', 'assistant'] %}
                {{- raise_exception('no tools') }}
            {%- endif %}
            {{- '<|im_start|>' ~ m.role ~ '\\n' + m['content'] + eos_token + '\\n' }}
        {%- endfor %}
        {{- '<|im_start|>assistant\\n' if add_generation_prompt }}""",
    "llama3": (
        "{% for m in messages %}{% set body = m.content | trim %}"
        "{% if not loop.index0 %}{{ bos_token }}{% endif %}"
        "<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ body }}<|eot_id|>{% endfor %}"
        "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
    ),
    "llama3 with a date": """{{ bos_token -}}
        {% set day = day | default('1 Jan 2024') %}
        {% set rules = '' %}
        {% if messages[0].role == 'system' %}
            {% set rules = messages[0].content.strip() %}
            {% set messages = messages[1:] %}
        {% endif %}
<|start_header_id|>system<|end_header_id|>

Date: {{ day }}

{{ rules }}<|eot_id|>
        {%- for m in messages %}
            {% if (m.role == 'user') != (loop.index % 2 == 1) %}{{ raise_exception('') }}{% endif %}
<|start_header_id|>{{ m.get('role') }}<|end_header_id|>

{{ m.content | trim + '<|eot_id|>' -}}
        {% endfor %}
        {% if add_generation_prompt is true %}
<|start_header_id|>assistant<|end_header_id|>

{% endif %}
""",
}


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def make_tokenizer(folder, template, llama=False, **special):
    library = pipelines.save(folder / "tokenizer.json", "llama3" if llama else "qwen")
    headers = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
    library.add_special_tokens(headers if llama else ["<|im_start|>"])
    ends = {"bos_token": "<|begin_of_text|>"} if llama else {"eos_token": "<|im_end|>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=library, **ends | special)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return tokenizer


def turns(*texts, system=None):
    found = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]
    return found if system is None else [{"role": "system", "content": system}, *found]


def conversations(count):
    generator = random.Random(0)

    def text():
        return pipelines.random_text(generator, generator.randint(0, 6))

    made = [turns(" hi\x1f", "\n\n yes \u3000"), turns("a", "", "b", "c", "d", system=" be\n")]
    for _ in range(count):
        texts = [text() for _ in range(generator.randint(2, 6))]
        made.append(turns(*texts, system=generator.choice([None, text()])))
    return made


def template_ids(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, return_dict=True, **options)["input_ids"]


def answer_mask(tokenizer, messages, first=0):
    """By the library's offsets: the tokens that end inside an answer or with its end of turn."""

    def length(count, **options):
        text = tokenizer.apply_chat_template(messages[:count], tokenize=False, **options)
        return len(text if options else text.removesuffix("\n"))

    spans = [
        (length(i, add_generation_prompt=True), length(i + 1))
        for i in range(first, len(messages))
        if messages[i]["role"] == "assistant"
    ]
    text = tokenizer.apply_chat_template(messages, tokenize=False)
    offsets = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True).offset_mapping
    return [int(any(start < stop <= end for start, end in spans)) for _, stop in offsets]


@pytest.mark.parametrize("name", TEMPLATES)
def test_ids_are_those_of_the_template_and_only_answers_are_trained_on(bench, name):
    tokenizer = make_tokenizer(bench.folder / "t", TEMPLATES[name], "llama" in name)
    chats = conversations(40)
    got = bench.prepare("a", lines({"messages": chat} for chat in chats), tokenizer="t")
    assert got == [template_ids(tokenizer, chat) for chat in chats]
    assert masks(bench.out) == [answer_mask(tokenizer, chat) for chat in chats]


@pytest.mark.sanitize
def test_a_prompt_of_messages_is_context_even_where_it_has_answers(bench):
    tokenizer = make_tokenizer(bench.folder / "t", CHATML)
    chat = turns("a", "b", "c", "d")
    got = bench.prepare("a", lines([{"prompt": chat[:3], "completion": chat[3:]}]), tokenizer="t")
    assert got == [template_ids(tokenizer, chat)]
    assert masks(bench.out) == [answer_mask(tokenizer, chat, first=3)]


@pytest.mark.parametrize("style", ["chatml", "llama3"])
def test_a_chosen_template_replaces_the_tokenizer_s_and_goes_with_the_shards(bench, style):
    tokenizer = make_tokenizer(bench.folder / "t", TEMPLATES[style], style == "llama3")
    chats = [*conversations(3), turns("q", "a")]
    wanted = [template_ids(tokenizer, chat) for chat in chats]
    make_tokenizer(bench.folder / "t", "[INST]", style == "llama3")
    rows = [{"chat": chat} for chat in chats]
    assert (
        bench.prepare("a", lines(rows), tokenizer="t", chat_template=style, field="chat") == wanted
    )
    stored = PreTrainedTokenizerFast.from_pretrained(bench.out / "tokenizer")
    assert [template_ids(stored, chat) for chat in chats] == wanted
    pair = lines([{"prompt": "q", "completion": "a"}])
    assert bench.prepare("a", pair, tokenizer="t", chat_template=style) == wanted[-1:]


def test_a_template_is_found_in_the_configuration_too(bench):
    tokenizer = make_tokenizer(bench.folder / "t", TEMPLATES["default system"])
    (bench.folder / "t/chat_template.jinja").unlink()
    named = [{"name": "tool_use", "template": "x"}, {"name": "default"}]
    named[1]["template"] = tokenizer.chat_template
    for value in (tokenizer.chat_template, named):
        config = {"eos_token": {"content": "<|im_end|>"}, "chat_template": value}
        bench.write("t/tokenizer_config.json", json.dumps(config))
        got = bench.prepare("a", lines([{"messages": turns("q", "a")}]), tokenizer="t")
        assert got == [template_ids(tokenizer, turns("q", "a"))]


@pytest.mark.sanitize
def test_a_template_that_cannot_be_run_is_refused_and_only_for_conversations(bench):
    make_tokenizer(bench.folder / "t", CHATML)
    row = lines([{"messages": turns("q", "a")}])
    for template, words in {
        CHATML.replace("m.content", "m.content | wordwrap"): "line 2: the filter wordwrap is not",
        "{% include 'other' %}" + CHATML: "line 1: the tag include is not supported",
        "{% for m of messages %}{% endfor %}" + CHATML: "of stands where in should",
    }.items():
        bench.write("t/chat_template.jinja", template)
        assert words in bench.refusal("a", row, tokenizer="t", on_error="skip")
    assert len(bench.prepare("a", lines(["plain text"]), tokenizer="t")) == 1
    assert "no chat template" in bench.refusal("a", row)
    assert "<|eot_id|>" in bench.refusal("a", row, tokenizer="t", chat_template="llama3")


@pytest.mark.sanitize
def test_a_conversation_that_cannot_be_laid_out_is_refused(bench):
    make_tokenizer(bench.folder / "t", CHATML)
    chat = turns("q", "a")
    for words, row in {
        "no message from the assistant": {"messages": chat[:1]},
        'messages[2]: the role "tool"': {"messages": [*chat, {"role": "tool", "content": "x"}]},
        "tool calls": {"messages": [chat[0], chat[1] | {"tool_calls": [{}]}]},
        "tools are": {"messages": chat, "tools": [{}]},
        '"content" is a list': {"messages": turns([{"type": "text"}], "a")},
        '"role" is missing': {"messages": [{"from": "human", "value": "q"}]},
    }.items():
        assert words in bench.refusal("a", lines([row]), tokenizer="t")


@pytest.mark.sanitize
def test_a_mangled_template_is_reproduced_or_refused(bench, sample):
    tokenizers = {
        llama: make_tokenizer(bench.folder / f"t{llama}", CHATML, llama) for llama in (False, True)
    }
    chats = conversations(0)
    rows = lines({"messages": chat} for chat in chats)
    pieces = [*(bytes([byte]) for byte in b"{}%#-'\"\\[]().|:+ \n01"), b" not ", b"{% endif %}"]
    for seed in sample(range(3000), 25):
        generator = random.Random(seed)
        name = generator.choice(list(TEMPLATES))
        source = mutated(TEMPLATES[name].encode(), generator, pieces)
        bench.write(f"t{'llama' in name}/chat_template.jinja", source)
        got = bench.survives("a", rows, tokenizer=f"t{'llama' in name}")
        try:
            tokenizer, template = tokenizers["llama" in name], source.decode()
            wanted = got and [template_ids(tokenizer, c, chat_template=template) for c in chats]
        except Exception:  # what is broken only where it is never reached may pass
            continue
        assert got == wanted, source


def make_model(folder, template, **special):
    tokenizer = make_tokenizer(folder, template, **special)
    shape = {"vocab_size": len(tokenizer), "initializer_range": 0.15}
    reference.make_model(folder, eos_token_id=tokenizer.eos_token_id, **shape)
    return tokenizer


@pytest.mark.parametrize("system", [None, "Be brief."])
def test_generate_answers_as_transformers_does(tmp_path, system):
    tokenizer = make_model(tmp_path, TEMPLATES["default system"])
    ids = template_ids(tokenizer, turns("Why?", system=system), add_generation_prompt=True)
    output = reference.load(tmp_path).generate(
        torch.tensor([ids]), max_new_tokens=12, do_sample=False
    )
    flags = FLAGS | {"model": tmp_path, "prompt": "Why?", "system": system}
    answer = tessera("generate", chat=True, max_new_tokens=12, **flags).stdout
    wanted = tokenizer.decode(output[0, len(ids) :]).replace("\r\n", "\n").replace("\r", "\n")
    assert answer == wanted + "\n"
    assert "need --chat" in refusal("generate", chat_template="chatml", **flags)


def test_a_model_tuned_on_completions_stops_at_their_end_token(bench):
    model, export = bench.folder / "model", bench.folder / "export"
    tokenizer = make_model(model, None, eos_token="<|endoftext|>")
    rows = lines([{"prompt": "q", "completion": "a"}] * 64)
    bench.prepare("a", rows, tokenizer=model, eos="<|im_end|>")
    size = {"seq_len": 16, "global_batch": 1, "steps": 1}
    Run(bench.folder / "run", model=model, data=bench.out, export=export, **size | FLAGS).train()
    ends = json.loads((export / "generation_config.json").read_text())["eos_token_id"]
    assert tokenizer.convert_ids_to_tokens(ends) == ["<|im_end|>", "<|endoftext|>"]


def test_a_tuned_base_model_stops_at_the_end_of_its_turn(bench):
    """The model itself has no template, and ends texts with another token."""
    model, export = bench.folder / "model", bench.folder / "export"
    make_model(model, None, eos_token="<|endoftext|>")
    bench.prepare("a", lines([{"messages": turns("Who?", "It is me.")}] * 64), tokenizer=model)
    size = {"seq_len": 32, "global_batch": 2, "steps": 60, "lr": 1e-2}
    Run(bench.folder / "run", model=model, data=bench.out, export=export, **size | FLAGS).train()
    assert (
        tessera("generate", model=export, prompt="Who?", chat=True, **FLAGS).stdout == "It is me.\n"
    )
    tokenizer = PreTrainedTokenizerFast.from_pretrained(export)
    ids = template_ids(tokenizer, turns("Who?"), add_generation_prompt=True)
    output = reference.load(export).generate(torch.tensor([ids]), max_new_tokens=30)
    assert tokenizer.decode(output[0, len(ids) :]) == "It is me.<|im_end|>"
