"""The independent reference for preferences: TRL's own DPOTrainer, and pairs to give it."""

import random
import tempfile
import warnings

import datasets
import reference
from peft_reference import with_adapter
from test_chat import turns
from transformers import AutoTokenizer, PrinterCallback
from trl import DPOConfig, DPOTrainer

datasets.disable_progress_bars()

# Tessera's keys, and TRL's.
REWARDS = {
    "reward_chosen": "rewards/chosen",
    "reward_rejected": "rewards/rejected",
    "reward_margin": "rewards/margins",
    "reward_accuracy": "rewards/accuracies",
}
WORDS = ["the", "then", "there", "tide", "is", "in", "at", "noon", "Größe", "grün", "7", "."]


def make_pairs(shape, count, seed=0):
    """Strings are cut anywhere, so that some prompts end within a token. Some sides are longer
    than the tests' --seq-len."""
    generator = random.Random(seed)

    def text(most):
        return " ".join(generator.choices(WORDS, k=generator.randint(2, most)))

    def pair():
        if shape.endswith("strings"):
            prompt = text(3)[: generator.choice([None, -1])]
            sides = [generator.choice([" a ", "e "]) + text(9), " o " + text(9)]
        else:
            prompt = turns(*[text(2) for _ in range(generator.choice([1, 1, 3]))])
            sides = [[{"role": "assistant", "content": f"{i} {text(9)}"}] for i in (1, 2)]
        generator.shuffle(sides)
        if shape.startswith("whole"):
            return {"chosen": prompt + sides[0], "rejected": prompt + sides[1]}
        return {"prompt": prompt, "chosen": sides[0], "rejected": sides[1]}

    return [pair() for _ in range(count)]


def make_trainer(options, pairs, held_out, adapter=None):
    """Takes train's flags, with --shuffle off and a constant rate."""
    model, frozen = reference.load(options["model"]), None
    if adapter:
        model = with_adapter(model, adapter, trainable=True)
    if "reference" in options or not adapter:
        frozen = reference.load(options.get("reference", options["model"]))
    config = DPOConfig(
        output_dir=tempfile.gettempdir(),
        loss_type=options.get("preference_loss", "sigmoid"),
        beta=options.get("preference_beta", 0.1),
        max_length=options["seq_len"] + 1,  # the last token is only a target
        per_device_train_batch_size=options["global_batch"],
        per_device_eval_batch_size=len(held_out),
        train_sampling_strategy="sequential",
        max_steps=options["steps"],
        learning_rate=options["lr"],
        lr_scheduler_type="constant",
        adam_beta2=0.95,
        weight_decay=options["weight_decay"],
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = DPOTrainer(
        model,
        frozen,
        config,
        train_dataset=datasets.Dataset.from_list(pairs),
        eval_dataset=datasets.Dataset.from_list(held_out),
        processing_class=AutoTokenizer.from_pretrained(options["model"]),
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def train(options, pairs, held_out, adapter=None):
    """The last step's line has the scores of `held_out`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer = make_trainer(options, pairs, held_out, adapter)
        trainer.train()
        scores = trainer.evaluate()
    keys = REWARDS | {"loss": "loss"}
    lines = [
        {own: line[key] for own, key in keys.items()} | {"grad_norm": line["grad_norm"]}
        for line in trainer.state.log_history
        if "grad_norm" in line
    ]
    lines[-1] |= {f"eval_{own}": scores[f"eval_{key}"] for own, key in keys.items()}
    return reference.Trajectory(trainer.model, {}, lines)
