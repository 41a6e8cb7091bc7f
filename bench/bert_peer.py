"""Pretrains transformers' BERT, under FSDP2 on several ranks. Prints its times as JSON."""

import argparse
from typing import Any

import h5py
import peer
import torch
from transformers import AutoConfig, AutoModelForPreTraining

IGNORED = -100


def read_examples(path: str, device: torch.device) -> dict[str, torch.Tensor]:
    """By the names that the model takes."""
    with h5py.File(path) as file:
        arrays = {name: torch.from_numpy(file[name][:]).long().to(device) for name in file}
    labels = torch.full_like(arrays["input_ids"], IGNORED)
    labels.scatter_(1, arrays["masked_lm_positions"], arrays["masked_lm_ids"])
    labels[:, 0] = IGNORED  # where the lists' padding went
    return {
        "input_ids": arrays["input_ids"],
        "attention_mask": arrays["input_mask"],
        "token_type_ids": arrays["segment_ids"],
        "labels": labels,
        "next_sentence_label": arrays["next_sentence_labels"][:, None],
    }


def train(args: argparse.Namespace) -> list[float]:
    device = peer.join(args.device)
    with device:
        model = AutoModelForPreTraining.from_config(  # type: ignore[no-untyped-call]
            AutoConfig.from_pretrained(args.model), attn_implementation="sdpa"
        )
    model = peer.wrap(model, args.precision, args.mode, args.lora_rank)
    examples = read_examples(args.data, device)

    def loss_of(rows: torch.Tensor) -> Any:
        longest = int(examples["attention_mask"][rows].sum(1).max())
        return model(**{name: array[rows, :longest] for name, array in examples.items()}).loss

    return peer.fit(args, model, torch.arange(len(examples["labels"]), device=device), loss_of)


if __name__ == "__main__":
    peer.main(argparse.ArgumentParser(description=__doc__), train)
