"""The token files that `train` reads in place."""

import random
import re

import h5py
import numpy as np
import pytest
import reference
import token_formats as write
from product import Fault, Run, assert_identical, errors, execute, report, tessera

pytestmark = pytest.mark.sanitize


@pytest.fixture(scope="module")
def documents(job):
    """The job's tokens, with an empty document among them."""
    ends = [*sorted(random.Random(0).sample(range(1, 20000), 300)), 20000]
    return np.split(np.load(job["data"]).astype(np.int64), [ends[0], *ends[:-1]])


def npy(path, array):
    np.save(path, array)
    return path


def cerebras(path, documents):
    tokens = np.concatenate(documents)
    count = (len(tokens) - 1) // 24 * 24
    planes = [tokens[:count], np.ones(count), tokens[1 : count + 1]]
    return write.hdf5(
        path, "gzip", data=np.stack([p.reshape(-1, 24) for p in planes], 1).astype("i4")
    )


def overlapping_rows(path, documents):
    rows = np.lib.stride_tricks.sliding_window_view(np.concatenate(documents), 25)[::24]
    ones = [np.ones(25, "i1")] * len(rows)
    return write.hdf5(
        path, "gzip", input_ids=write.padded(rows, 0), input_mask=write.padded(ones, 0)
    )


def in_chunks(path, documents, size, libver=None):
    """Chunks of one token are not written where that token is the fill value."""
    tokens = np.concatenate(documents).astype(">u2")
    offsets = np.append(0, write.ends_of(documents))
    with h5py.File(path, "w", libver=libver) as file:
        stored = file.create_dataset(
            "tokens", tokens.shape, tokens.dtype, chunks=(size,), fillvalue=tokens[1]
        )
        written = np.flatnonzero((tokens != tokens[1]) | (size > 1))
        for run in np.split(written, np.flatnonzero(np.diff(written) > 1) + 1):
            stored[run[0] : run[-1] + 1] = tokens[run]
        file.create_dataset("document_offsets", data=offsets, chunks=(3,))
    return path


FORMATS = {
    "three levels of chunks": lambda f, d: in_chunks(f / "a.h5", d, 3),
    "chunks never written": lambda f, d: in_chunks(f / "a.h5", d, 1),
    "a newer index of chunks": lambda f, d: in_chunks(f / "a.h5", d, 7, "v110"),
    "shard": lambda f, d: write.shard(f / "a.h5", d),
    "hdf5 of any name": lambda f, d: write.hdf5(
        f / "a", "gzip", ids=np.concatenate(d).astype(">i4")
    ),
    "hdf5 rows": lambda f, d: write.hdf5(f / "a", input_ids=np.concatenate(d).reshape(-1, 50)),
    "hdf5 padded rows": lambda f, d: overlapping_rows(f / "a.hdf5", d),
    "cerebras": lambda f, d: cerebras(f / "a.h5", d),
    "megatron prefix": lambda f, d: write.megatron(f / "a", d),
    "megatron index": lambda f, d: write.megatron(f / "a", d, "i4").with_suffix(".idx"),
    "megatron folder": lambda f, d: write.megatron(f / "a", d, "i8").parent,
    "llm.c": lambda f, d: write.llmc(f / "a.bin", d),
    "llm.c wide": lambda f, d: write.llmc(f / "misnamed.npy", d, "u4"),
    "datatrove": lambda f, d: write.datatrove(f / "a.ds", d).parent,
    "datatrove wide": lambda f, d: write.datatrove(f / "a.ds", d, "u4").with_name("a*"),
    "bare": lambda f, d: write.bare(f / "é b.BIN", d).parent,
    "npy bytes": lambda f, d: npy(f / "a.npy", np.concatenate(d).astype("u1")),
    "npy rows": lambda f, d: npy(f / "a.npy", np.concatenate(d).astype(">u2").reshape(-1, 100)),
    "npy wide": lambda f, d: npy(f / "a.npy", np.concatenate(d).astype(">i8")),
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.fixture(scope="module")
def shuffled(job, tmp_path_factory):
    return Run(tmp_path_factory.mktemp("shuffled"), **job | {"shuffle": "on", "steps": 4}).train()


@pytest.mark.parametrize("name", FORMATS)
def test_the_same_tokens_train_alike_in_every_format(new_run, shuffled, documents, folder, name):
    run = new_run(data=FORMATS[name](folder, documents), shuffle="on", steps=4)
    assert_identical(run.train(), shuffled)


@pytest.mark.parametrize(
    "name", ["shard", "three levels of chunks", "megatron index", "datatrove wide"]
)
def test_stored_boundaries_are_read(documents, folder, name):
    found = report("inspect", FORMATS[name](folder, documents), verify=True)
    lengths = sorted(map(len, documents))
    assert (found["tokens"], found["documents"]) == (20000, 302)
    assert [found["lengths"][key] for key in ("shortest", "median", "longest")] == [
        0,
        lengths[151],
        lengths[-1],
    ]


def test_a_folder_of_mixed_files_is_one_stream_under_a_low_limit(job, new_run, one_rank, folder):
    writers = [(write.shard, "h5"), (write.llmc, "bin"), (write.datatrove, "ds")]
    for number, part in enumerate(np.split(np.load(job["data"]), range(13, 1600, 5))):
        writer, suffix = writers[number % 3]
        writer(folder / f"{number:03}.{suffix}", [part])
    (folder / "._000.h5").write_bytes(b"\0\5\26\7")
    run = new_run(data=folder)
    execute(["prlimit", "--nofile=128", *run.command()])
    assert_identical(run, one_rank)


def test_coming_back_to_a_shard_only_opens_and_reads_it(job, new_run, folder, tmp_path):
    """The HDF5 library, and telling a file's format, also ask for its status or its neighbours'."""
    for number, part in enumerate(np.split(np.load(job["data"]), 40)):
        in_chunks(folder / f"{number:02}.h5", np.split(part, 5), 100)

    def other_calls(steps):
        watch = Fault(tmp_path / f"calls-{steps}", ".h5")
        execute(
            [
                *watch.prefix,
                *new_run(data=folder, shuffle="on", steps=steps, global_batch=32).command(),
            ]
        )
        return [call for call in watch.calls() if not re.search("openat|pread64|close", call)]

    assert len(other_calls(4)) == len(other_calls(3)) > 0


def test_the_width_of_bare_tokens_follows_the_vocabulary_or_the_flag(
    new_run, one_rank, documents, folder
):
    wide = write.bare(folder / "a.bin", documents, "u4")
    assert "--token-type uint32" in new_run(data=wide).refusal()
    assert_identical(new_run(data=wide, token_type="uint32").train(), one_rank)

    large = {
        "model": reference.make_model(folder / "m", vocab_size=65537, hidden_size=8),
        "steps": 1,
    }
    tokens = np.arange(65537 - 200, 65537)
    runs = [write.bare(folder / "b.bin", [tokens], "u4"), npy(folder / "b.npy", tokens)]
    assert_identical(*(new_run(data=data, **large).train() for data in runs))


def test_synthetic_data_is_uniform_and_needs_no_file(new_run):
    run = new_run(data="synthetic", global_batch=100, steps=1).train()
    ids = [sample["inputs"] for sample in report("inspect", run.folder, step=1)["samples"]]
    counts = np.bincount(np.ravel(ids))
    assert (len(counts), counts.min() > 3, counts.max() < 40) == (131, True, True)


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (np.zeros(500, np.float32), "must be integers"),
        (np.zeros((5, 10, 10), np.uint16), "3 dimensions"),
        (np.zeros((50, 10), np.uint16, order="F"), "Fortran order"),
        (np.full(500, -100), "is -100"),
        (np.full(500, 2**32 + 1), "is 4294967297"),
        (np.zeros(0, np.uint16), "0 tokens"),
    ],
)
def test_an_array_that_is_not_tokens_is_refused(new_run, tmp_path, array, words):
    assert words in new_run(data=npy(tmp_path / "t.npy", array)).refusal()


ROWS = np.ones((40, 30), "i4")


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"input_ids": ROWS, "masked_lm_positions": ROWS}, "already masked"),
        ({"input_ids": ROWS, "compression": "lzf"}, "compressed with lzf"),
        ({"input_ids": ROWS * 1.0}, "must be integers"),
        ({"input_ids": ROWS, "attention_mask": ROWS[1:]}, "does not fit the shape"),
        ({"input_ids": ROWS, "attention_mask": ROWS * np.arange(30) % 2}, "padding between"),
        ({"input_ids": ROWS, "attention_mask": ROWS * 0}, "no example"),
        ({"input_ids": ROWS, "labels": ROWS * 131}, "is 131"),
        ({"data": np.ones((4, 2, 30), "i4")}, "three dimensions"),
        ({"tokens": ROWS.ravel(), "loss_mask": ROWS.ravel()}, "in rows"),
        ({"tokens": ROWS.ravel(), "document_offsets": [0, 1201]}, "must run from 0"),
        ({"a": ROWS, "b": ROWS}, "no data set named"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_hdf5_that_would_train_wrongly_is_refused(new_run, tmp_path, arrays, words):
    message = new_run(data=write.hdf5(tmp_path / "a.h5", **arrays)).refusal()
    assert words in message
    assert "a.h5" in message


@pytest.mark.parametrize(("version", "cause"), [(2, "no /pair_origins"), (3, "newer Tessera")])
def test_a_shard_that_is_not_of_its_version_or_is_of_a_later_one_is_refused(
    new_run, documents, tmp_path, version, cause
):
    with h5py.File(write.shard(tmp_path / "t.h5", documents), "a") as shard:
        shard.attrs["tessera_format"] = version
    assert cause in new_run(data=tmp_path / "t.h5").refusal()


def test_masked_and_plain_files_do_not_share_a_folder(new_run, documents, folder):
    write.shard(folder / "a.h5", documents)
    write.shard(folder / "b.h5", documents, documents)
    assert "masked differently" in new_run(data=folder).refusal()


@pytest.mark.parametrize("name", ["shard", "megatron prefix", "llm.c", "datatrove", "npy wide"])
def test_a_cut_file_is_refused_on_opening(new_run, documents, folder, name):
    data = FORMATS[name](folder, documents)
    for path in [path for path in folder.iterdir() if path.suffix != ".metadata"]:
        whole = path.read_bytes()
        path.write_bytes(whole[:-8])
        assert str(folder / "a.") in new_run(data=data).refusal()
        path.write_bytes(whole)


@pytest.mark.parametrize(
    ("name", "suffix", "offset", "byte", "words"),
    [
        ("npy rows", ".npy", 6, 9, ".npy version 9 is not supported"),
        ("llm.c", ".bin", 4, 3, "version 3 of llm.c's format"),
        ("megatron prefix", ".idx", 17, 7, "type 7, and tokens must be integers"),
        ("datatrove", ".metadata", 4, ord("3"), "3 bytes, not 2 or 4"),
    ],
)
def test_an_unknown_version_or_type_is_named(documents, folder, name, suffix, offset, byte, words):
    data = FORMATS[name](folder, documents)
    with next(folder.glob(f"*{suffix}")).open("r+b") as file:
        file.seek(offset)
        file.write(bytes([byte]))
    assert words in tessera("inspect", data, status=2).stderr


@pytest.mark.parametrize("name", ["npy rows", "llm.c", "megatron prefix", "datatrove", "bare"])
def test_a_mangled_file_is_read_or_refused(documents, folder, sample, name):
    data = FORMATS[name](folder, documents[:8] * 100 if name == "npy rows" else documents[:8])
    files = {path: path.read_bytes() for path in sorted(folder.iterdir())}
    for seed in sample(range(500), 8):
        choice = random.Random(seed)
        path = choice.choice([p for p in files if p.suffix not in (".bin", ".ds")] or list(files))
        mangled = bytearray(files[path])
        for _ in range(choice.randint(1, 4)):
            reach = min(len(mangled), choice.choice([12, 80, 400]))
            mangled[choice.randrange(reach)] = choice.choice(b"\0\1\x7f\x80\xff ,()'9-<|")
        path.write_bytes(mangled)
        result = tessera("inspect", data, verify=True, status=None)
        assert (result.returncode, len(errors(result.stderr))) in ((0, 0), (2, 1)), result.stderr
        path.write_bytes(files[path])


def test_a_mangled_index_of_chunks_is_read_or_refused(documents, folder, sample):
    path = in_chunks(folder / "a.h5", documents[:8], 3)
    whole = path.read_bytes()
    nodes = [found.start() for found in re.finditer(b"TREE\1", whole)]
    for seed in sample(range(60), 4):
        choice, mangled = random.Random(seed), bytearray(whole)
        mangled[choice.choice(nodes) + choice.randrange(120)] = choice.choice(b"\0\1\x7f\xff")
        path.write_bytes(mangled)
        result = tessera("inspect", path, verify=True, status=None)
        assert (result.returncode, len(errors(result.stderr))) in ((0, 0), (2, 1)), result.stderr


def test_hdf5_of_any_shapes_and_values_is_read_or_refused(folder, sample):
    names = ["document_offsets", "loss_mask", "attention_mask", "labels"]
    for seed in sample(range(1000), 25):
        choice, generator = random.Random(seed), np.random.default_rng(seed)
        shape = choice.choice([(40,), (40,), (6, 9), (6, 9), (4, 3, 7), (0,), (3, 0), (1, 1), ()])
        arrays = {"tokens": generator.integers(9, size=shape)}
        for name in choice.sample(names, choice.randrange(4)):
            values = choice.choice([[0, 1, 1, 1], [1], [-100, 5], [-(2**63), 2**63 - 1, 3, 50]])
            arrays[name] = generator.choice(values, shape).astype(choice.choice(["i8", "u8", "?"]))
            if name == "document_offsets":
                arrays[name] = np.array([0, *generator.choice(values, 3), 40], "i8")
        result = tessera("inspect", write.hdf5(folder / "a.h5", **arrays), seq_len=4, status=None)
        assert (result.returncode, len(errors(result.stderr))) in ((0, 0), (2, 1)), result.stderr


def test_tokens_past_four_billion_are_read_from_the_right_place(job, tmp_path):
    """The file is sparse, and only its end is evaluated."""
    count, last = 2**32 + 10**6, np.load(job["data"])[:49]
    tokens = np.lib.format.open_memmap(tmp_path / "large.npy", "w+", np.uint16, (count,))
    tokens[-49:] = last
    del tokens
    flags = {key: job[key] for key in ("model", "seq_len", "device")}
    wanted = report("eval", data=npy(tmp_path / "small.npy", last), **flags)
    assert report("eval", data=tmp_path / "large.npy", split=f"{count - 49},49", **flags) == wanted


def test_nothing_is_written_beside_the_data_however_long_the_run(new_run, documents, folder):
    data = write.megatron(folder / "a", documents)
    new_run(data=data, steps=None, tokens="1T", shuffle="on", nproc=2).train(stop_after=1)
    assert sorted(path.name for path in folder.iterdir()) == ["a.bin", "a.idx"]
