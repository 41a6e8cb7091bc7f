"""Random sequences of what users and clusters do to runs, against a model of what must remain.

The model knows a run as its line: the settings of each stretch of steps. What a line's checkpoints
must hold comes from unbroken launches in folders of their own.
"""

import json
import os
import random
import signal
from collections import namedtuple
from contextlib import suppress

import checkpoint_format
import numpy as np
from product import Fault, Run, children, contents, processes, refusal, tessera, wait_for
from safetensors.numpy import load_file

STEPS, EXPORT_EVERY, MOVES = 24, 4, 18
RATES = (1e-3, 3e-3, 1e-2)
JOB = {
    "model": "tiny",
    "model_set": "num_hidden_layers=1",
    "seq_len": 8,
    "global_batch": 2,
    "steps": STEPS,
    "threads": 1,
    "device": "cpu",
}
CHOICES = {
    "keep": (3, 1, 2),
    "keep_every": (3, 5, None),
    "save_every": (1, 2, 7),
    "save_mode": ("sync", "async"),
    "keep_best": (True, False),
    "eval_batches": (1, 2),
}
Stretch = namedtuple("Stretch", "after lr reset")


def shard_of(checkpoint):
    return (checkpoint / "shard-00000.zst").read_bytes()


def up_to(line, step):
    return tuple(stretch for stretch in line if stretch.after < step)


class Oracle:
    def __init__(self, folder, job):
        self.folder, self.job, self.runs = folder, job, {}

    def run(self, line):
        if line not in self.runs:
            after, lr, reset = line[-1]
            resume = self.checkpoint(line, after) if after else None
            run = Run(self.folder / str(len(self.runs)), **self.job, save_every=1, keep=0)
            self.runs[line] = run.train(lr=lr, reset=reset, resume=resume, accept_changes=True)
        return self.runs[line]

    def checkpoint(self, line, step):
        return self.run(up_to(line, step)).checkpoint(step)

    def loss(self, line, step):
        return next(m["loss"] for m in self.run(up_to(line, step)).metrics() if m["step"] == step)


class Subject:
    """A run, with what the model expects of it."""

    def __init__(self, home, job, line, first):
        self.home, self.line, self.first = home, line, first
        self.run = Run(home / "run", **job, lr=line[-1].lr, accept_changes=True, eval_every=2)
        self.run.options |= {"export": home / "model", "export_every": EXPORT_EVERY}
        self.run.options |= {"export_dtype": "fp32"} | {k: v[0] for k, v in CHOICES.items()}
        self.request = None  # the last one that was carried out, if nothing has changed since
        self.lines, self.kept, self.best = set(), set(), None

    def step(self):
        return max([self.first, *self.run.steps()])

    def all_shards(self):
        """Those of set-aside too."""
        return {shard_of(path) for path in (self.run.folder / "checkpoints").glob("**/step-*")}

    def all_lines(self):
        texts = [path.read_text() for path in self.run.folder.rglob("metrics*.jsonl")]
        lines = [json.loads(line) for text in texts for line in text.split("\n")[:-1]]
        return {(line["step"], line["loss"]) for line in lines}


class World:
    def __init__(self, folder, seed, oracle):
        self.folder, self.random, self.oracle = folder, random.Random(seed), oracle
        self.subjects = [Subject(folder / "0", oracle.job, (Stretch(0, RATES[0], None),), 0)]
        self.users_files, self.story = {}, []

    def launch(self, subject, trouble, stop_after=None):
        """Gives the status. Trouble strikes at a random system call, if there are that many."""
        number = self.random.randint(1, self.random.choice([150, 700]))
        action = {None: "none", "kill": "kill", "signal": "hold"}[trouble]
        fault = Fault(self.folder / "calls", subject.home, action, number)
        fault.log.unlink(missing_ok=True)
        self.story.append(f"{trouble} at {number}: {subject.run.command(stop_after=stop_after)}")
        others = {s.home: contents(s.home) for s in self.subjects if s is not subject}
        before = set(subject.run.steps())
        with processes(self.folder) as group:
            process = group.start(fault.prefix + subject.run.command(stop_after=stop_after))
            if trouble == "signal":
                wait_for(lambda: len(fault.calls()) >= number or process.poll() is not None)
                with suppress(OSError, IndexError):
                    os.kill(children(process.pid)[0], signal.SIGTERM)
                fault.release()
            (status,) = group.statuses()
            self.story.append(group.log())
        assert status in {None: [0], "kill": [0, 137], "signal": [0, 75]}[trouble]
        assert others == {home: contents(home) for home in others}
        if every := subject.run.options["keep_every"]:
            new = [step for step in set(subject.run.steps()) - before if step % every == 0]
            subject.kept |= {shard_of(subject.run.checkpoint(step)) for step in new}
        self.check_nothing_is_lost(subject)
        return status

    def complete(self, subject, start, steps):
        """Launches the same command until it ends well, as a scheduler would."""
        troubles = self.random.choices(["kill", "signal"], k=self.random.choice([0, 1, 1, 2]))
        for trouble in troubles:
            if self.launch(subject, trouble, steps) == 0:
                break
        else:
            self.launch(subject, None, steps)
        assert min(start + steps, STEPS) <= subject.step() <= start + steps * (len(troubles) + 1)
        self.check_outcome(subject)

    def check_nothing_is_lost(self, subject):
        for content, home in self.users_files.items():
            assert content in contents(home).values()
        assert subject.kept <= subject.all_shards()
        lines = subject.all_lines()
        assert subject.lines <= lines
        subject.lines = lines
        link = subject.run.folder / "checkpoints/best"
        now = checkpoint_format.read_manifest(link)["evaluation"] if link.exists() else None
        if subject.best and subject.best[0] not in subject.all_shards():
            rivals = [
                checkpoint_format.read_manifest(subject.run.checkpoint(step))
                for step in subject.run.steps()
            ]
            assert any(
                rival.get("evaluation", {}).get("best_step") == rival["step"]
                and rival["evaluation"]["fingerprint"] == subject.best[1]["fingerprint"]
                and rival["evaluation"]["best_loss"] <= subject.best[1]["best_loss"]
                for rival in rivals
            )
        subject.best = now and (shard_of(link), now)

    def check_export(self, folder, line, step):
        state = checkpoint_format.read(self.oracle.checkpoint(line, step))
        for name, array in load_file(folder / "model.safetensors").items():
            np.testing.assert_array_equal(array, state[name, "weight"], f"{folder}: {name}")

    def check_outcome(self, subject):
        run, line, last = subject.run, subject.line, subject.step()
        for step in run.steps():
            assert shard_of(run.checkpoint(step)) == shard_of(self.oracle.checkpoint(line, step))
        steps = range(subject.first + 1, last + 1)
        assert run.column("step") == list(steps)
        assert run.column("loss") == [self.oracle.loss(line, step) for step in steps]
        assert [m["step"] for m in run.metrics() if "eval_loss" in m] == [
            step for step in steps if step % 2 == 0
        ]
        assert run.status()["state"] == ("finished" if last == STEPS else "stopped")
        wanted = [s for s in range(max(subject.first, 1), last + 1) if s % EXPORT_EVERY == 0]
        found = sorted(subject.home.glob("model-step-????????"))
        assert [int(path.name[-8:]) for path in found] == wanted
        for path, step in zip(found, wanted, strict=True):
            self.check_export(path, line, step)
        assert (subject.home / "model/config.json").exists() == (last == STEPS)
        if last == STEPS:
            self.check_export(subject.home / "model", line, last)

    def ask(self, subject, resume=None, reset=None, lr=None):
        """Gives the step that the run must go on from."""
        options = subject.run.options
        request = (resume, reset, lr) if resume or reset else None
        start = subject.step()
        is_new = request != subject.request if request else lr != subject.line[-1].lr
        if is_new:
            start = int(resume.name[-8:]) if resume else start
            later = [step for step in subject.run.steps() if step > start]
            subject.kept |= {shard_of(subject.run.checkpoint(step)) for step in later}
            subject.line = (*up_to(subject.line, start), Stretch(start, lr, reset))
            subject.request = request
        options |= {"resume": resume, "reset": reset, "lr": lr}
        return start

    def train(self, subject):
        self.complete(subject, subject.step(), self.random.randint(1, 6))

    def finish(self, subject):
        self.complete(subject, subject.step(), STEPS)

    def change_flags(self, subject):
        for name in sorted(CHOICES):
            subject.run.options[name] = self.random.choice(CHOICES[name])
        self.train(subject)

    def change_rate_or_reset(self, subject):
        if subject.step() < STEPS:
            reset = self.random.choice([None, "optimizer"])
            self.complete(subject, self.ask(subject, None, reset, self.random.choice(RATES)), 2)

    def some_checkpoint(self, subject):
        steps = [step for step in subject.run.steps() if step < STEPS]
        return subject.run.checkpoint(self.random.choice(steps)) if steps else None

    def roll_back(self, subject):
        """Often twice to the same step, as in a search for a rate that works."""
        checkpoint = self.some_checkpoint(subject)
        reset = self.random.choice([None, None, "optimizer"])
        for lr in self.random.sample(RATES, self.random.choice([1, 2, 2])):
            if checkpoint and checkpoint.exists():
                start = self.ask(subject, checkpoint, reset, lr)
                self.complete(subject, start, self.random.randint(1, 3))

    def branch(self, parent):
        if len(self.subjects) < 3 and (checkpoint := self.some_checkpoint(parent)):
            home, step = self.folder / str(len(self.subjects)), int(checkpoint.name[-8:])
            subject = Subject(home, self.oracle.job, parent.line, step)
            self.subjects.append(subject)
            self.complete(
                subject, self.ask(subject, checkpoint, None, self.random.choice(RATES)), 2
            )

    def export(self, subject):
        target = self.folder / "exported"
        if any(target.glob("note-*")):
            assert "did not write" in refusal("export", subject.run.folder, out=target)
        else:
            tessera("export", subject.run.folder, out=target, dtype="fp32")
            self.check_export(target, subject.line, subject.step())
        self.check_nothing_is_lost(subject)

    def leave_a_file(self, subject):
        places = [subject.run.folder, subject.run.checkpoint(), self.folder / "exported"]
        place = self.random.choice(
            sorted(p for p in places + list(subject.home.glob("model*")) if p.is_dir())
        )
        content = f"note {len(self.users_files)}".encode()
        (place / f"note-{len(self.users_files)}.txt").write_bytes(content)
        self.users_files[content] = self.folder if place.name == "exported" else subject.home

    def intrude(self, subject):
        before = contents(subject.home)
        thief = Run(self.folder / "thief", **self.oracle.job, accept_changes=True)
        thief.refusal(checkpoint_dir=subject.run.folder / "checkpoints")
        assert contents(subject.home) == before

    def play(self):
        moves = [self.train, self.change_flags, self.change_flags, self.roll_back, self.roll_back]
        moves += [self.change_rate_or_reset, self.branch, self.export, self.finish]
        moves += [self.leave_a_file, self.intrude]
        self.train(self.subjects[0])
        for move in self.random.choices(moves, k=MOVES):
            self.story.append(move.__name__)
            move(self.random.choice(self.subjects))
        for subject in self.subjects:
            self.finish(subject)


def test_no_sequence_of_moves_loses_anything_or_changes_the_outcome(tmp_path, sample):
    tokens = np.random.default_rng(0).integers(0, 250, 400, np.uint16)
    np.save(tmp_path / "train.npy", tokens[:340])
    np.save(tmp_path / "eval.npy", tokens[340:])
    job = JOB | {"data": tmp_path / "train.npy", "eval_data": tmp_path / "eval.npy"}
    oracle = Oracle(tmp_path / "oracle", job)
    for seed in sample(range(40), 3):
        (tmp_path / f"world-{seed}").mkdir()
        world = World(tmp_path / f"world-{seed}", seed, oracle)
        try:
            world.play()
        except AssertionError:
            print(f"seed {seed}", *world.story, sep="\n")
            raise
