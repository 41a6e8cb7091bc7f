"""transformers' own Jinja, the real templates in TRL's package, and what chat_driver.c makes of
them."""

import functools
import importlib.util
import itertools
import json
import re
from datetime import datetime
from pathlib import Path

from product import BUILD, execute
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.utils import chat_template_utils

DRIVER_DATE = datetime(2024, 2, 9)


@functools.cache
def trl_templates():
    """By name, with TRL's own rewrites, whose names end in _training."""
    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    return {path.stem: path for path in sorted(folder.glob("*.jinja"))}


def compiled(source):
    return chat_template_utils._compile_jinja_template(source)


def drive(*arguments, **request):
    output = execute([BUILD / "chat_driver", *arguments], input=json.dumps(request)).stdout
    return [json.loads(line) for line in output.splitlines()]


def save_tokenizer(folder):
    """Bytes, and as special tokens whatever looks like one in any of the templates."""
    pattern = r"<[|\uff5c][^<>\s'\"{}]*>|<\w+\|>|</?(?:\w+_of_\w+|think|assistant)>|\[/?[A-Z_]+\]"
    found = {t for path in trl_templates().values() for t in re.findall(pattern, path.read_text())}
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    library = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    library.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    library.decoder = decoders.ByteLevel()
    library.add_special_tokens(["<s>", "</s>", *sorted(found)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=library, bos_token="<s>", eos_token="</s>")
    tokenizer.save_pretrained(folder)
    return tokenizer


def bracketed(example):
    """The text of one of the driver's examples, with what is trained on in brackets."""
    text, cuts = example["text"].encode(), [0, *example["marks"], None]
    parts = [text[start:end].decode() for start, end in itertools.pairwise(cuts)]
    return "".join(f"⟦{part}⟧" if i % 2 else part for i, part in enumerate(parts))
