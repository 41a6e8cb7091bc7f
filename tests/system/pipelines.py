"""Small tokenizers in each family's style, trained here, and texts that try them hard."""

import functools
import json
import random
from pathlib import Path

import h5py
import numpy as np
from product import BUILD, execute
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

MARK = "\u2581"
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_PATTERN = LLAMA3_PATTERN.replace("{1,3}", "")
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
NEMO_PATTERN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN3_5_PATTERN = QWEN_PATTERN.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(
    r"[^\s\p{L}", r"[^\s\p{L}\p{M}"
)
SUFFIX = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
O200K_PATTERN = NEMO_PATTERN.replace(f"{LOWER}+|", f"{LOWER}+{SUFFIX}|").replace(
    rf"{LOWER}*|\p{{N}}|", rf"{LOWER}*{SUFFIX}|\p{{N}}{{1,3}}|"
)
DEEPSEEK_PATTERNS = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*"
    "|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
]
CODE = Path(random.__file__).read_text()

# fmt: off
BLOCKS = [
    (0x00, 0x7F), (0x20, 0x7E), (0x61, 0x7A), (0x30, 0x39), (0x80, 0x24F), (0x300, 0x36F),
    (0x370, 0x4FF), (0x590, 0x6FF), (0x900, 0xFFF), (0x1100, 0x11FF), (0x1E00, 0x218F),
    (0x3040, 0x30FF), (0x4E00, 0x4E40), (0xAC00, 0xAC60), (0xF900, 0xFFFF), (0x10000, 0x1FFFF),
    (0x1F600, 0x1F64F), (0x80, 0xD7FF), (0xE000, 0x10FFFF),
]
PHRASES = [
    " ", " ", "  ", "\n", "\n\n", "\t", "\r\n", " \n ", " " * 30, "\u00a0", "\u180e", "\u3000",
    "\x85", "\x1f", "\u2028", MARK, "'s", "'LL", "'\u017f", "n't", "1234567", "e\u0301", "\u212b",
    "\u1100\u1161\u11a8", "\uac00\u11a7", "\u0f73", "<0x41>", "<s>", "</s>", "<s", "<|endoftext|>",
    "<|endof", "<|im_end|>", "<|end_of_text|>", "[L]", "[R]", "[LR]", "caf\u00e9", "cafe\u0301",
    " the", "HelloWorld", " unreachable",
]
# fmt: on
RUNS = ["a", "A", " ", "\n", "7", "=", MARK, "\u4e00", "\U0001f600", "\u0301", "\u0f73", "\0"]


def random_text(generator, parts):
    def part():
        kind = generator.random()
        if kind < 0.5:
            return generator.choice(PHRASES)
        if kind < 0.6:
            return CODE[(start := generator.randrange(len(CODE))) : start + 30]
        block = generator.choice(BLOCKS)
        return "".join(chr(generator.randint(*block)) for _ in range(generator.randint(1, 5)))

    return "".join(part() for _ in range(parts))


def texts(seed, count):
    generator = random.Random(seed)
    mixed = [random_text(generator, generator.randint(1, 30)) for _ in range(count)]
    runs = [f"{side}{run * size}{side}" for run in RUNS for side, size in (("", 333), ("x", 64))]
    return ["", *PHRASES, *mixed, *runs, CODE[:8000]]


def trained(tokenizer, **settings):
    corpus = [text.replace("\0", "") for text in texts(0, 150)]
    trainer = trainers.BpeTrainer(show_progress=False, max_token_length=24, **settings)
    tokenizer.train_from_iterator(corpus, trainer)
    return tokenizer


def byte_level(*splits, specials=("<|endoftext|>",), nfc=False, gaps=False, **settings):
    tokenizer = Tokenizer(models.BPE())
    if nfc:
        tokenizer.normalizer = norm.NFC()
    last = pre.ByteLevel(**{"add_prefix_space": False} | settings)
    tokenizer.pre_tokenizer = pre.Sequence([*splits, last]) if splits else last
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.ByteLevel()
    alphabet = {"limit_alphabet": 150} if gaps else {"initial_alphabet": pre.ByteLevel.alphabet()}
    trained(tokenizer, vocab_size=900, **alphabet).add_special_tokens(list(specials))
    return tokenizer


def by_pattern(pattern, **settings):
    return byte_level(pre.Split(Regex(pattern), "isolated"), use_regex=False, **settings)


def with_tokens(tokenizer, tokens):
    """Puts tokens in the model's vocabulary that no merge makes."""
    description = json.loads(tokenizer.to_str())
    vocabulary = description["model"]["vocab"]
    for token in tokens:
        vocabulary.setdefault(token, len(vocabulary))
    return Tokenizer.from_str(json.dumps(description))


def template(tokenizer, single):
    names = [(word, tokenizer.token_to_id(word)) for word in single.split() if word != "$A"]
    return processors.TemplateProcessing(single=single, special_tokens=names)


def byte_fallback(byte_count=256, fuse_unk=True):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=fuse_unk, byte_fallback=True))
    tokenizer.normalizer = norm.Replace(" ", MARK)
    tokenizer.pre_tokenizer = pre.Split(Regex(f"{MARK}*[^{MARK}]+"), "isolated")
    trained(tokenizer, vocab_size=700, limit_alphabet=200, special_tokens=["<unk>", "<s>", "</s>"])
    tokenizer = with_tokens(tokenizer, [f"<0x{byte:02X}>" for byte in range(byte_count)])
    tokenizer.normalizer = tokenizer.pre_tokenizer = None
    tokenizer.post_processor = template(tokenizer, "<s> $A")
    steps = [decoders.Replace(MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


def stripping_tokens(normalized):
    sides = {"[L]": (True, False), "[R]": (False, True), "[LR]": (True, True)}
    return [
        AddedToken(name, lstrip=left, rstrip=right, normalized=normalized)
        for name, (left, right) in sides.items()
    ]


def llama2():
    tokenizer = byte_fallback()
    tokenizer.normalizer = norm.Sequence([norm.Prepend(MARK), norm.Replace(" ", MARK)])
    tokenizer.add_tokens([*stripping_tokens(False), AddedToken("<|im_end|>", normalized=True)])
    return tokenizer


def mistral():
    tokenizer = byte_fallback()
    tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
    return tokenizer


def gemma():
    tokenizer = byte_fallback()
    tokenizer.normalizer = norm.Replace(" ", MARK)
    tokenizer.pre_tokenizer = pre.Split(" ", "merged_with_previous")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    tokenizer.add_tokens([AddedToken(run, normalized=False) for run in ("\n", "\n\n", MARK * 2)])
    return tokenizer


def deepseek():
    splits = [pre.Split(Regex(pattern), "isolated") for pattern in DEEPSEEK_PATTERNS]
    tokenizer = byte_level(*splits, use_regex=False)
    tokenizer.normalizer = norm.Sequence([])
    return tokenizer


def metaspace():
    """With unknown tokens, and a template on both sides."""
    tokenizer = byte_fallback(byte_count=0xE0, fuse_unk=False)
    tokenizer.pre_tokenizer = pre.Sequence([pre.Metaspace(), pre.Digits()])
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.post_processor = template(tokenizer, "<s> $A </s>")
    return tokenizer


def unknowns():
    tokenizer = byte_fallback(byte_count=0xE0)
    tokenizer.pre_tokenizer = pre.Split(" ", "removed")
    tokenizer.decoder = None
    return tokenizer


def llama3():
    tokenizer = with_tokens(by_pattern(LLAMA3_PATTERN, specials=()), ["\u0120unreachable"])
    tokenizer.model.ignore_merges = True
    tokenizer.add_special_tokens(["<|begin_of_text|>", "<|end_of_text|>"])
    begin = template(tokenizer, "<|begin_of_text|> $A")
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), begin])
    return tokenizer


def neox():
    tokenizer = byte_level(nfc=True)
    spaces = [AddedToken(" " * count, normalized=True) for count in range(24, 1, -1)]
    tokenizer.add_tokens([*spaces, *stripping_tokens(True), "cafe\u0301"])
    return tokenizer


BERT_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def bert(**normalizer):
    """The trainer's WordPiece vocabulary changes from run to run, so this one is cut from BPE's."""
    words = Tokenizer(models.BPE())
    words.normalizer, words.pre_tokenizer = (
        norm.BertNormalizer(**normalizer),
        pre.BertPreTokenizer(),
    )
    pieces = sorted(trained(words, vocab_size=500, limit_alphabet=200).get_vocab())
    tokens = [*BERT_TOKENS, *pieces, *(f"##{piece}" for piece in pieces if piece != "q")]
    tokenizer = Tokenizer(
        models.WordPiece({token: i for i, token in enumerate(tokens)}, unk_token="[UNK]")
    )
    tokenizer.normalizer, tokenizer.pre_tokenizer = words.normalizer, words.pre_tokenizer
    tokenizer.add_special_tokens(BERT_TOKENS)
    tokenizer.post_processor = template(tokenizer, "[CLS] $A [SEP]")
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def cased_bert():
    tokenizer = bert(lowercase=False, clean_text=False, handle_chinese_chars=False)
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_tokens([*stripping_tokens(True), " do not ' go ."])
    return tokenizer


def roberta():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    specials = ["<s>", "<pad>", "</s>", "<unk>"]
    trained(
        tokenizer,
        vocab_size=900,
        initial_alphabet=pre.ByteLevel.alphabet(),
        special_tokens=specials,
    )
    tokenizer.add_special_tokens([AddedToken("<mask>", lstrip=True)])
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    return tokenizer


FAMILIES = {
    "gpt2": byte_level,
    "neox": neox,
    "llama2": llama2,
    "llama3": llama3,
    "mistral": mistral,
    "nemo": lambda: by_pattern(NEMO_PATTERN),
    "qwen": lambda: by_pattern(QWEN_PATTERN, nfc=True, specials=("<|endoftext|>", "<|im_end|>")),
    "qwen3_5": lambda: by_pattern(QWEN3_5_PATTERN, nfc=True),
    "o200k": lambda: by_pattern(O200K_PATTERN),
    "olmo2": lambda: byte_level(
        pre.Split(Regex(LLAMA3_PATTERN), "removed", invert=True), use_regex=False
    ),
    "gemma": gemma,
    "deepseek": deepseek,
    "joined": lambda: byte_level(
        pre.Split(Regex(r"\s|e+"), "merged_with_previous"), use_regex=False
    ),
    "smollm": lambda: byte_level(pre.Digits(individual_digits=True), gaps=True),
    "inverted": lambda: byte_level(
        pre.Split(Regex(r"\p{L}+|\d{2}|\s"), "removed", invert=True), add_prefix_space=True
    ),
    "metaspace": metaspace,
    "unknowns": unknowns,
    "bert": bert,
    "cased_bert": cased_bert,
    "roberta": roberta,
}


@functools.cache
def described(family):
    return FAMILIES[family]().to_str()


def description(family):
    return json.loads(described(family))


def save(path, content):
    """Takes a family or a description, and gives the library's reading of the file."""
    text = described(content) if isinstance(content, str) else json.dumps(content)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return Tokenizer.from_str(text)


def drive(paths, texts=(), ids=()):
    """What tokenizer_driver.c makes of each tokenizer."""
    request = json.dumps({"texts": list(texts), "ids": list(ids)})
    lines = execute([BUILD / "tokenizer_driver", *paths], input=request).stdout.split("\n")
    assert len(lines) == len(paths) + 1
    return [json.loads(line) for line in lines[:-1]]


def assert_agrees(path, texts, decode=True):
    """Decodes the texts' ids and random ones, which make broken characters."""
    library, generator = Tokenizer.from_file(str(path)), random.Random(0)
    wanted = [library.encode(text).ids for text in texts]
    ids = range(library.get_vocab_size() + 5)
    lists = wanted + [generator.choices(ids, k=12) for _ in range(300)] if decode else []
    (result,) = drive([path], texts, lists)
    assert "error" not in result, result
    for encoded in result["encoded"]:
        for text, got, own in zip(texts, encoded, wanted, strict=True):
            np.testing.assert_array_equal(got, own, ascii(text[:300]))
    for own, parts in zip(lists, result["decoded"], strict=True):
        assert "".join(parts) == library.decode(own, skip_special_tokens=False), own


def documents(folder):
    """The ids that prepare wrote, by document."""
    found = []
    for path in sorted(folder.glob("*.h5")):
        with h5py.File(path) as shard:
            found += np.split(shard["tokens"][:], shard["document_offsets"][1:-1].astype(int))
    return [document.tolist() for document in found]
