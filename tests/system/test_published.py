"""Published weights and their tokenizer give in Tessera what they give in transformers."""

from pathlib import Path

import bert_files
import bert_reference
import httpx
import numpy as np
import pytest
import reference
import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled
from pipelines import documents
from product import Run, assert_follows, report, tessera
from transformers import AutoTokenizer

FILES = ["config.json", "generation_config.json", "model.safetensors", "tokenizer*.json"]
UNREACHABLE = (httpx.ConnectError, httpx.ConnectTimeout, OfflineModeIsEnabled)
FLAGS = {"precision": "fp32", "device": "cpu", "threads": 1}
SEQ_LEN = 16
TEXT = (
    "The baker opens her shop at six in the morning, and the first bread is sold by seven. "
    "On Saturdays there is a long line of people in the street, so her brother comes to help. "
    "They close at noon, count the money, wash the floor and walk home along the river."
)


def download(name):
    """The client raises the same error whatever the hub answered, so its cause decides."""
    try:
        return Path(snapshot_download(name, allow_patterns=FILES))
    except LocalEntryNotFoundError as error:
        if isinstance(error.__cause__, UNREACHABLE):
            pytest.skip(f"the Hugging Face hub cannot be reached: {error.__cause__}")
        raise


@pytest.fixture(scope="module")
def model():
    return download("distilbert/distilgpt2")


@pytest.fixture(scope="module")
def tokenizer(model):
    return AutoTokenizer.from_pretrained(model)


@pytest.fixture
def data(tokenizer, tmp_path):
    np.save(tmp_path / "tokens.npy", np.array(tokenizer(TEXT).input_ids, np.uint16))
    return tmp_path / "tokens.npy"


def test_the_loss_is_that_of_transformers(model, data):
    tokens = np.load(data).astype(np.int64)
    with torch.no_grad():
        samples = range((len(tokens) - 1) // SEQ_LEN)
        wanted = reference.loss_of(reference.load(model), tokens, samples, SEQ_LEN).item()
    assert wanted < 0.5 * np.log(50257)  # far better than guessing, so the weights are trained
    got = report("eval", model=model, data=data, seq_len=SEQ_LEN, **FLAGS)
    assert got["loss"] == pytest.approx(wanted, rel=1e-5)


def test_greedy_text_is_that_of_transformers(model, tokenizer):
    prompt = "The baker opens her shop"
    inputs = tokenizer(prompt, return_tensors="pt")
    (ids,) = reference.load(model).generate(**inputs, max_new_tokens=12, do_sample=False)
    assert len(ids[inputs.input_ids.shape[1] :].unique()) > 5
    text = tessera("generate", model=model, prompt=prompt, max_new_tokens=12, **FLAGS).stdout
    assert text == tokenizer.decode(ids) + "\n"


def test_training_and_the_export_match_transformers(model, tokenizer, data, tmp_path):
    """The keys' bias has no gradient but rounding noise, which the usual epsilon would magnify."""
    no_dropout = {"embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0}
    size = {"seq_len": SEQ_LEN, "global_batch": 1, "steps": 3, "shuffle": "off"}
    rates = {"lr": 2e-4, "warmup_steps": 1, "min_lr": 1e-4, "eps": 1e-3}
    run = Run(tmp_path / "run", model=model, data=data, **size, **rates, **FLAGS)
    run.train(model_set=[f"{key}={value}" for key, value in no_dropout.items()])
    tessera("export", run.folder, out=tmp_path / "export", dtype="fp32")

    wanted = reference.train(run.options, reference.load(model, **no_dropout))
    assert_follows(run, wanted)
    exported = reference.weights_of(reference.load(tmp_path / "export"))
    for name, weight in reference.weights_of(wanted.model).items():
        # Trained weights are so large beside their updates that rounding them to fp32 shows.
        rounding = size["steps"] * np.finfo(np.float32).eps * np.linalg.norm(weight)
        update = np.linalg.norm(weight - wanted.start[name])
        assert np.linalg.norm(exported[name] - weight) < 1e-3 * update + rounding, name
    assert AutoTokenizer.from_pretrained(tmp_path / "export")(TEXT) == tokenizer(TEXT)


def masked_pairs(tokenizer, labelled):
    """Each sentence with the next, and every fifth word masked."""
    sentences = [f"{sentence}." for sentence in TEXT.removesuffix(".").split(". ")]
    examples = []
    for i, pair in enumerate(zip(sentences, sentences[1:] + sentences[:1], strict=True)):
        encoded = tokenizer(*pair, return_token_type_ids=True)
        ids = np.array(encoded.input_ids)
        positions = np.flatnonzero(~np.isin(ids, tokenizer.all_special_ids))[i::5]
        labels = ids[positions].tolist()
        ids[positions] = tokenizer.mask_token_id
        label = int(i == len(sentences) - 1) if labelled else None
        types = encoded.token_type_ids if labelled else [0] * len(ids)
        examples.append(bert_files.Example(ids.tolist(), types, positions.tolist(), labels, label))
    return examples


@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base"])
def test_an_encoder_has_the_ids_and_the_loss_of_transformers_and_so_has_its_export(name, tmp_path):
    encoder, is_bert = download(name), "roberta" not in name
    tokenizer = AutoTokenizer.from_pretrained(encoder)
    text = f"{TEXT} Na\u00efve caf\u00e9s, \u6771\u4eac & a {tokenizer.mask_token}!"
    (tmp_path / "text.txt").write_text(text)
    tessera("prepare", tmp_path / "text.txt", tokenizer=encoder, out=tmp_path / "shards")
    assert documents(tmp_path / "shards") == [tokenizer(text).input_ids]

    examples = masked_pairs(tokenizer, labelled=is_bert)
    data = bert_files.fixed(tmp_path / "examples.hdf5", examples)
    got = report("eval", model=encoder, data=data, seq_len=64, **FLAGS)
    tessera("export", encoder, out=tmp_path / "export", dtype="fp32")
    for folder in (encoder, tmp_path / "export"):
        model = bert_reference.load(folder)
        with torch.no_grad():
            wanted = bert_reference.scores(model, examples)
        assert wanted["accuracy"] > 0.4
        for key, value in wanted.items():
            assert got[key] == pytest.approx(value.item(), rel=1e-4), key
