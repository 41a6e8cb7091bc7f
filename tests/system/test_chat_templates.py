"""Every real template in TRL's package gives apply_chat_template's ids, with the assistant's text
trained on and nobody else's. What a template cannot show draws a warning or is refused."""

import copy
import functools
import itertools
import json
import random
import re
from contextlib import suppress
from datetime import date
from unittest import mock

import pytest
from corpora import Bench, lines, masks, mutated
from templating import DRIVER_DATE, bracketed, compiled, drive, save_tokenizer, trl_templates

ORIGINALS = [name for name in trl_templates() if not name.endswith("_training")]
REWRITES = [name for name in trl_templates() if name.endswith("_training")]
WANT_PARTS = ("idefics", "llava", "smolvlm_training")
# The assistant's words are SAID, and everybody else's HEARD. Each is in one place.
WORDS = re.compile(r"(?:SAID|HEARD)\d+x")


def make_chats():
    numbers = itertools.count()

    def heard(role, **more):
        return {
            "role": role,
            "content": f"HEARD{next(numbers)}x, “é”\nHEARD{next(numbers)}x",
        } | more

    def said(**more):
        return {"role": "assistant", "content": f'SAID{next(numbers)}x "ü"\n\n{word()}.'} | more

    def word():
        return f"SAID{next(numbers)}x"

    def exchange(count, **more):
        ids = [f"call{next(numbers):05}" for _ in range(count)]
        functions = [{"name": "look", "arguments": {"at": word(), "depth": 2}} for _ in ids]
        calls = [
            {"id": i, "type": "function", "function": f}
            for i, f in zip(ids, functions, strict=True)
        ]
        replies = [heard("tool", tool_call_id=i, name="look") for i in ids]
        return [said(tool_calls=calls, **more), *replies]

    def tools():
        properties = {
            key: {"type": kind, "description": "."}
            for key, kind in [("at", "string"), ("depth", "integer")]
        }
        parameters = {"type": "object", "properties": properties, "required": ["at"]}
        function = {
            "name": "look",
            "description": f"HEARD{next(numbers)}x",
            "parameters": parameters,
        }
        return [{"type": "function", "function": function}]

    def user():
        return heard("user")

    def thought():
        return said(reasoning_content=word())

    def inline():
        return said(content=f"<think>\n{word()}\n</think>\n\n{word()}")

    chats = {
        "plain": [user(), said()],
        "system": [heard("system"), user(), said()],
        "multi-turn": [message for _ in range(4) for message in (user(), said())],
        "unanswered": [user(), said(), user()],
        "reasoning": [user(), thought(), user(), thought()],
        "inline reasoning": [user(), inline(), user(), inline()],
        "tools": [user(), *exchange(1, content=None), said(), user(), said()],
        "tools and reasoning": [
            user(),
            *exchange(1, content="", reasoning_content=word()),
            said(),
            user(),
            said(),
        ],
        "parallel calls": [user(), *exchange(2), said()],
    }
    return {
        kind: {"messages": chat} | ({"tools": tools()} if "tools" in kind else {})
        for kind, chat in chats.items()
    }


CHATS = make_chats()


def words_of(value):
    return WORDS.findall(json.dumps(value))


def respelt(messages, key="reasoning_content", parts=False, strings=False, blank=...):
    messages = copy.deepcopy(messages)
    for message in messages:
        if "reasoning_content" in message:
            message[key] = message.pop("reasoning_content")
        if blank is not ... and not message["content"]:
            message["content"] = blank
        if parts and message["content"]:
            message["content"] = [{"type": "text", "text": message["content"]}]
        for call in message.get("tool_calls", []) if strings else []:
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return messages


# What a user of transformers would have to try by hand. The first changes nothing.
SPELLINGS = [
    {},
    {"blank": ""},
    {"blank": None},
    {"parts": True},
    {"key": "thinking"},
    {"key": "reasoning"},
]
SPELLINGS += [{"strings": True}, {"strings": True, "blank": None}, {"strings": True, "blank": ""}]


def as_generated(render, messages):
    """Mistral's templates give the system prompt only to a question that is the last message. The
    model then reads it in the generation prompt, and the answer follows that."""
    text = render(messages)
    if messages[0]["role"] != "system" or all(word in text for word in words_of(messages[0])):
        return text
    prompt, bare = (render(messages[start:-1], add_generation_prompt=True) for start in (0, 1))
    return prompt + text.removeprefix(bare) if text.startswith(bare) else text


def spelt(tokenizer, source, chat, day):
    """For each spelling that transformers takes: the messages, where their answers end, and the
    text of the conversation up to each answer and as a whole."""
    options = {"chat_template": source, "tools": chat.get("tools"), "strftime_now": day.strftime}
    render = functools.partial(tokenizer.apply_chat_template, tokenize=False, **options)
    for spelling in SPELLINGS:
        messages = respelt(chat["messages"], **spelling)
        ends = [i + 1 for i, message in enumerate(messages) if message["role"] == "assistant"]
        try:
            texts = [as_generated(render, messages[:end]) for end in [*ends, len(messages)]]
        except Exception:
            continue
        yield messages, ends, texts


def shown_prefixes(tokenizer, source, chat):
    """Those texts in the first spelling that shows all of it; None if there is none."""
    for messages, ends, texts in spelt(tokenizer, source, chat, date.today()):
        wanted = [
            [w for w in words_of([messages[:end], chat.get("tools")]) if "HEARD" in w]
            + words_of(messages[end - 1])
            for end in ends
        ]
        shown = all(
            word in text for words, text in zip(wanted, texts, strict=False) for word in words
        )
        if shown and not any(re.search(r"None(<|\n<|$)|\[\{'type'", text) for text in texts):
            return texts
    return None


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("templates")


@pytest.fixture(scope="module")
def tokenizer(folder):
    return save_tokenizer(folder / "tokenizer")


@pytest.fixture(scope="module")
def driven(folder, tokenizer):
    paths = [str(path) for path in trl_templates().values()]
    got = drive("chats", folder / "tokenizer", templates=paths, conversations=[*CHATS.values()])
    return dict(zip(trl_templates(), got, strict=True))


def trained_runs(tokenizer, ids, mask):
    runs = itertools.groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1])
    return [tokenizer.decode([id for id, _ in run]) for trained, run in runs if trained]


def assert_trains_on_what_is_shown(tokenizer, source, chat, examples):
    renderings = [
        text for _, _, texts in spelt(tokenizer, source, chat, DRIVER_DATE) for text in texts
    ]
    assert all(example["text"] in renderings for example in examples)
    shown = {word for one in examples for word in words_of(one["text"]) if "SAID" in word}
    assert sorted(trained_words(examples)) == sorted(shown)


def trained_words(examples):
    return words_of(re.findall("⟦[^⟧]*⟧", "".join(map(bracketed, examples))))


def lists_tools_late(chat, text):
    """Mistral's templates move the tools to the last question, where an earlier call cannot see
    them."""
    after_first_answer = text.partition("SAID")[2]
    return any(word in after_first_answer for word in words_of(chat.get("tools")))


def test_the_package_has_its_templates():
    assert len(ORIGINALS) > 100
    assert len(REWRITES) > 90


@pytest.mark.parametrize("name", ORIGINALS)
def test_a_real_template_gives_its_ids_and_trains_on_the_assistant_alone(
    tmp_path, folder, tokenizer, driven, name
):
    path, bench = trl_templates()[name], Bench(tmp_path)
    texts = {kind: shown_prefixes(tokenizer, path.read_text(), CHATS[kind]) for kind in CHATS}
    for kind, result in zip(CHATS, driven[name]["results"], strict=True):
        if isinstance(result, str):
            assert not texts[kind], kind
            assert re.search("leaves out|raise_exception|has no place for", result), kind
            continue
        assert result[0]["warned"] == (not texts[kind]), kind
        if not texts[kind]:
            assert_trains_on_what_is_shown(tokenizer, path.read_text(), CHATS[kind], result)
    assert texts["plain"]
    assert texts["multi-turn"]
    assert not isinstance(driven[name]["results"][[*CHATS].index("reasoning")], str)

    kinds = [kind for kind in CHATS if texts[kind]]
    rows = lines(CHATS[kind] for kind in kinds)
    got = bench.prepare("rows", rows, tokenizer=folder / "tokenizer", chat_template=path, threads=1)
    examples = list(zip(got, masks(bench.out), strict=True))
    for kind in kinds:
        allowed = tokenizer(texts[kind], add_special_tokens=False).input_ids
        own = [(ids, mask) for ids, mask in examples if ids in allowed]
        examples = [example for example in examples if example not in own]
        runs = [run for example in own for run in trained_runs(tokenizer, *example)]
        said = [word for word in words_of(CHATS[kind]) if "SAID" in word]
        assert sorted(WORDS.findall("".join(runs))) == sorted(said), kind
        assert len(runs) == sum(m["role"] == "assistant" for m in CHATS[kind]["messages"]), kind
        # GLM ends a turn by beginning the next, so nothing ends its last.
        ended = [run.endswith(tuple(driven[name]["stops"])) for run in runs]
        assert ended.count(False) <= (len(own) if name.startswith("glm") else 0), kind
        # gpt-oss ends earlier answers with a token that the model must not stop at.
        if kind in ("plain", "system", "multi-turn", "unanswered", "tools") and name != "gptoss":
            first_question = allowed[1:2] if lists_tools_late(CHATS[kind], texts[kind][-1]) else []
            assert [ids for ids, _ in own] == first_question + allowed[-1:], kind
    assert not examples


def tagged(source, chat):
    """The text with what is between generation tags in brackets; None if the template raises."""
    template = compiled(source)
    (tracker,) = (e for name, e in template.environment.extensions.items() if "Tracker" in name)
    variables = {"tools": None, "documents": None, "add_generation_prompt": False}
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "strftime_now": DRIVER_DATE.strftime}
    with (
        mock.patch.object(tracker, "_generation_support", lambda caller: f"⟦{caller()}⟧"),
        suppress(Exception),
    ):
        return template.render(variables | tokens | chat)
    return None


def essence(text):
    """Without what is a matter of taste: white space, a <think> tag that a generation prompt may
    supply, and Phi's end of text after the last turn's own end."""
    return re.sub(r"</?think>|⟦</s>⟧$|(?<=⟧)</s>$|⟧⟦(?!</s>)", "", re.sub(r"\s|⟦\s*⟧", "", text))


@pytest.mark.parametrize("name", REWRITES)
def test_masks_are_those_of_trl_s_generation_tags(driven, name):
    compared = 0
    for kind, result in zip(CHATS, driven[name]["results"], strict=True):
        messages = respelt(CHATS[kind]["messages"], parts=name.startswith(WANT_PARTS))
        wanted = tagged(trl_templates()[name].read_text(), CHATS[kind] | {"messages": messages})
        # After a tool's reply its prompt has no header, so the model has to write one.
        if name == "diffusion_gemma_training" and "tools" in kind:
            continue
        if isinstance(result, str) or len(result) > 1 or not wanted:
            continue
        got = bracketed(result[0])
        # TRL takes messages as they come, and leaves out reasoning that its prompt switches off.
        same_text = re.sub("[⟦⟧]", "", got) == re.sub("[⟦⟧]", "", wanted)
        if same_text and "SAID" not in re.sub("⟦[^⟧]*⟧", "", wanted):
            assert essence(got) == essence(wanted), kind
            compared += 1
    assert compared >= 2


def random_chat(generator):
    """In any order of roles, with texts that may be blank or padded."""
    numbers = itertools.count()

    def text(who):
        word = f"{who}{next(numbers)}x"
        return generator.choice([word, word, word, f" \n{word}\n", f"<{word}", "", " "])

    messages = []
    for _ in range(generator.randint(1, 8)):
        last = messages[-1] if messages else {"role": "assistant"}
        usual = (
            "tool"
            if "tool_calls" in last
            else "user"
            if last["role"] == "assistant"
            else "assistant"
        )
        role = generator.choice([usual] * 12 + ["system", "user", "assistant", "tool"])
        message = {"role": role, "content": text("SAID" if role == "assistant" else "HEARD")}
        if role == "tool":
            message |= {"tool_call_id": "call00001", "name": "look"}
        if role == "assistant" and generator.random() < 0.2:
            message["reasoning_content"] = text("SAID")
        if role == "assistant" and generator.random() < 0.2:
            function = {"name": "look", "arguments": {"at": text("SAID")}}
            message["tool_calls"] = [{"id": "call00001", "type": "function", "function": function}]
        messages.append(message)
    return {"messages": messages}


@pytest.mark.sanitize
def test_any_conversation_trains_on_each_word_of_the_assistant_once_or_is_refused(
    folder, tokenizer, sample
):
    chats = [random_chat(random.Random(seed)) for seed in sample(range(2000), 60)]
    paths = [str(trl_templates()[name]) for name in ORIGINALS]
    accepted = 0
    for name, got in zip(
        ORIGINALS,
        drive("chats", folder / "tokenizer", templates=paths, conversations=chats),
        strict=True,
    ):
        for chat, result in zip(chats, got["results"], strict=True):
            if isinstance(result, str):
                continue
            trained, said = trained_words(result), [w for w in words_of(chat) if "SAID" in w]
            if result and result[0]["warned"]:
                messages = chat["messages"]
                asides = [m.get("reasoning_content") for m in messages]
                asides += [m["content"] for m in messages if "tool_calls" in m]
                said = [word for word in said if word in trained or word not in words_of(asides)]
            assert sorted(trained) == sorted(said), (name, chat)
            accepted += 1
    assert accepted > 0.6 * len(chats) * len(paths)


@pytest.mark.sanitize
def test_a_mangled_real_template_never_has_another_s_text_trained_on(
    tmp_path, folder, tokenizer, sample
):
    pieces = [
        b" not ",
        b" ",
        b"-",
        b"1",
        b"{{ messages[0].content }}",
        b"{% break %}",
        b"{{ messages }}",
    ]
    paths = []
    for seed in sample(range(6000), 200):
        generator = random.Random(seed)
        paths.append(tmp_path / str(seed))
        source = trl_templates()[generator.choice(ORIGINALS)].read_bytes()
        paths[-1].write_bytes(mutated(source, generator, pieces))
    request = {"templates": [*map(str, paths)], "conversations": [*CHATS.values()]}
    results = [
        r for got in drive("chats", folder / "tokenizer", **request) for r in got.get("results", [])
    ]
    texts = [bracketed(example) for r in results if not isinstance(r, str) for example in r]
    assert len(texts) > len(paths)
    assert not [text for text in texts if re.search("⟦[^⟧]*HEARD", text)]
