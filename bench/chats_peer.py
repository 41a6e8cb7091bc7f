"""Trains on chats with TRL's SFTTrainer, under DDP on several ranks. Prints its times as JSON."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import peer
import torch
import trl_peer
from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer


def stand_in_tokenizer() -> Any:
    """The chats are ids already, so TRL asks it only for the id that pads."""
    words = Tokenizer(models.WordLevel({"<end>": 0}, "<end>"))
    return PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
        tokenizer_object=words, eos_token="<end>", pad_token="<end>"
    )


def train(args: argparse.Namespace) -> list[float]:
    """TRL trains on the tokens of `assistant_masks` alone."""
    chats = [json.loads(line) for line in Path(args.data).read_text().splitlines()]
    with tempfile.TemporaryDirectory() as folder:
        trainer = SFTTrainer(
            peer.wrap(
                peer.fresh_model(args.model, torch.device("cpu")),
                args.precision,
                args.mode,
                args.lora_rank,
            ),
            SFTConfig(packing=True, **trl_peer.settings(args, folder)),
            train_dataset=Dataset.from_list(chats),
            processing_class=stand_in_tokenizer(),
        )
        return trl_peer.time_steps(args, trainer)


if __name__ == "__main__":
    peer.main(argparse.ArgumentParser(description=__doc__), train)
