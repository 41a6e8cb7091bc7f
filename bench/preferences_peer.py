"""Trains on pairs with TRL's DPOTrainer, under DDP on several ranks. Prints its times as JSON."""

import argparse
import copy
import json
import tempfile
from pathlib import Path

import peer
import torch
import trl_peer
from datasets import Dataset
from transformers import PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer


def train(args: argparse.Namespace) -> list[float]:
    """With LoRA, TRL's reference is the model with its adapters turned off."""
    pairs = [json.loads(line) for line in Path(args.data).read_text().splitlines()]
    tokenizer = PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
        tokenizer_file=str(Path(args.data).with_name("tokenizer.json")),
        eos_token="<eos>",
        pad_token="<eos>",
    )
    model = peer.fresh_model(args.model, torch.device("cpu"))
    reference = None if args.lora_rank else copy.deepcopy(model)
    with tempfile.TemporaryDirectory() as folder:
        trainer = DPOTrainer(
            peer.wrap(model, args.precision, args.mode, args.lora_rank),
            reference,
            DPOConfig(**trl_peer.settings(args, folder)),
            train_dataset=Dataset.from_list(pairs),
            processing_class=tokenizer,
        )
        return trl_peer.time_steps(args, trainer)


if __name__ == "__main__":
    peer.main(argparse.ArgumentParser(description=__doc__), train)
