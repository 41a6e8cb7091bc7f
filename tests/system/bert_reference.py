"""The independent reference for encoders: transformers, with our dropout masks."""

import itertools
from unittest import mock

import bert_files
import dropout_masks
import reference
import torch
from transformers import AutoConfig, AutoModelForMaskedLM, AutoModelForPreTraining

SMALL = {
    "vocab_size": 131,
    "hidden_size": 40,
    "intermediate_size": 101,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 26,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}


def make_model(folder, family, kind=AutoModelForPreTraining, **changes):
    """Vectors differ from their usual constants, so that one left out or misplaced shows."""
    torch.manual_seed(0)
    model = kind.from_config(AutoConfig.for_model(family, **SMALL | changes))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def load(folder, kind=AutoModelForPreTraining, unexpected=()):
    """Fails on any tensor that is missing or of the wrong shape, and on others than these."""
    model, found = kind.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, attn_implementation="eager"
    )
    assert {name.split(".")[1] for name in found.pop("unexpected_keys")} == set(unexpected)
    assert not any(found.values()), found
    return model


def load_masked_lm(folder, **settings):
    return load(folder, AutoModelForMaskedLM, **settings)


def scores(model, examples):
    """transformers' own loss, and its parts."""
    batch = bert_files.tensors(examples)
    sentences = batch.pop("next_sentence_label", None)
    has_head = hasattr(getattr(model, "cls", None), "seq_relationship")
    labelled = has_head and sentences is not None
    output = model(**batch | ({"next_sentence_label": sentences} if labelled else {}))
    logits = output.prediction_logits if has_head else output.logits
    masked = batch["labels"] >= 0
    logits, labels = logits[masked], batch["labels"][masked]
    masked_loss = torch.nn.functional.cross_entropy(logits, labels)
    found = {"loss": masked_loss if output.loss is None else output.loss}
    found["accuracy"] = (logits.argmax(-1) == labels).double().mean()
    if labelled:
        found["masked_lm_loss"] = masked_loss
        found["next_sentence_loss"] = output.loss - masked_loss
    return found


def with_our_masks(seed, step):
    """transformers drops the embedding, and then in each layer the scores and the two branches."""
    key = dropout_masks.step_key(seed, step)
    sites = (site for site in itertools.count() if site == 0 or site % 4)

    def dropout(x, p, *_, **__):
        return dropout_masks.drop(x, p, dropout_masks.key_of(key, next(sites))) if p else x

    return mock.patch("torch.nn.functional.dropout", dropout)


def train(options, model, examples):
    """Takes train's flags, with --shuffle off."""
    size, lines = options["global_batch"], []

    def loss_at(model, step):
        batch = [examples[i % len(examples)] for i in range((step - 1) * size, step * size)]
        with with_our_masks(options["seed"], step):
            found = scores(model, batch)
        lines.append({key: value.item() for key, value in found.items()})
        return found["loss"]

    result = reference.train(options, model, loss_at)
    result.lines = [ours | theirs for ours, theirs in zip(lines, result.lines, strict=True)]
    return result
