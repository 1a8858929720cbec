"""Damages GGUF files at random, and prints the exit status of a command on each.

    python -m tests.support.fuzz DATA COUNT FILE.gguf...

Each command runs in a fork, so that a crash is seen and nothing has to be imported twice.
"""

import os
import random
import signal
import sys
from pathlib import Path

from gguf import GGUFReader

from edge_rec.cli.main import main
from edge_rec.conversion import requantize  # noqa: F401
from edge_rec.runtime import recommender  # noqa: F401
from edge_rec.runtime.bindings.llama import llama

PATIENCE = 60
EXTREMES = [0, 1, 2, 3, 31, 255, 2**16, 2**31 - 1, 2**31, 2**32 - 1]


def places_in(path):
    """The header's parts, as (offset, size), grouped so that a long list weighs as one key."""
    reader, groups = GGUFReader(path), []
    for field in [*reader.fields.values(), *(tensor.field for tensor in reader.tensors[:12])]:
        offset, parts = field.offset, []
        for part in field.parts:
            parts += [(offset, part.nbytes)] * (part.nbytes > 0)
            offset += part.nbytes
        groups += [parts[:6], parts[-1:], parts]
    return groups


def damaged(data, groups, rng):
    offset, size = rng.choice(rng.choice(groups))
    data, at = bytearray(data), offset + rng.randrange(size)
    match rng.randrange(8):
        case 0:
            del data[at:]
        case 1:
            data[at : at + 64] = bytes(64)
        case 2 | 3 | 4:
            data[at] ^= 1 << rng.randrange(8)
        case _:
            data[offset : offset + min(size, 4)] = rng.choice(EXTREMES).to_bytes(4, "little")[:size]
    return data


def status_of(arguments, log):
    if not (child := os.fork()):
        try:
            signal.alarm(PATIENCE)
            for stream in (1, 2):
                os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), stream)
            main(arguments)
        except SystemExit as ended:
            os._exit(ended.code)
        except BaseException as error:
            print(repr(error), flush=True)
        os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def fuzz(data, count, *files):
    os.environ["GGML_METAL_DEVICES"] = "0"  # A process cannot fork once Metal has started.
    llama()
    sources = [(Path(file).read_bytes(), places_in(file)) for file in files]
    path, log = (Path(files[0]).with_name(name) for name in ("damaged.gguf", "damaged.log"))
    recommend = ["recommend", str(path), "1", "--threads", "1", "--beams", "2"]
    commands = [
        recommend,
        [*recommend, "--engine", "ggml"],
        recommend,
        ["prompt", str(path), "--data", data, "--user", "u1"],
        ["convert", str(path), "--data", data, "--out", str(path.with_name("again.gguf"))],
    ]
    for seed in range(int(count)):
        rng = random.Random(seed)
        path.write_bytes(damaged(*rng.choice(sources), rng))
        status = status_of(command := rng.choice(commands), log)
        said = log.read_text(errors="replace")[-200:] if status not in (0, 2) else ""
        print(status, f"seed {seed}", command[0], repr(said), flush=True)


if __name__ == "__main__":
    fuzz(*sys.argv[1:])
