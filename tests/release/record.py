"""Records a release: small files of every stored format, and its flags and JSON keys.

    python -m tests.release.record tests/release/COMMIT

Run it once, with that release installed. What it wrote is never edited or made again.
"""

import io
import json
import os
import shutil
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path

from edge_rec.cli.main import main
from tests.release.surface import COMMANDS, flags, key_paths
from tests.support.datasets import tiny_dataset

SMALL = "layers = 1\nwidth = 32\nfeed_forward = 32\nheads = 2\nbatch_tokens = 128\ndropout = 0\n"
SETTINGS = {
    "title.toml": f"{SMALL}epochs = 20\nvocabulary = 300",
    "tune.toml": "teacher = true\nepochs = 2\nlearning_rate = 3e-3",
    "semantic.toml": f"{SMALL}epochs = 20",
    "atomic.toml": 'item_format = "atomic"\nlayers = 1\nwidth = 32\nfeed_forward = 32\nheads = 2\n'
    "tied_head = true\nepochs = 3\n[ranker]\nwidth = 16\nepochs = 3",
    "variants.toml": '[[variant]]\nquant = "f32"\n'
    '[[variant]]\nmethod = "od-llm"\ncalibration = 16\nrank_multiple = 4\nquant = "f32"',
    "study.toml": 'log = "log.csv"\nvariants = "variants.toml"\nthreads = 1\nrounds = 6\n'
    'baselines = ["markov", "sasrec"]\n[prepare]\nitems = "items.csv"\nmin_count = 2\n'
    '[model]\nrecipe = "atomic.toml"\n[protocol]\nusers = 8\nlength_penalty = 1',
}
FACTORS = "--calibration 16 --rank-multiple 4"
CHECKPOINTS = {
    "title": "train --recipe title.toml --item-format title",
    "semantic": "train --recipe semantic.toml --item-format semantic",
    "atomic": "train --recipe atomic.toml",
    "titled": "train --recipe title.toml --item-format atomic --titles",
    "factored": f"compress checkpoints/atomic --keep-tables 0.6 {FACTORS}",
    "tuned": "train --base checkpoints/title --recipe tune.toml --teacher checkpoints/atomic",
    "untuned": f"compress untuned --item-format title --method od-llm {FACTORS}",
}


def edge_rec(line):
    with redirect_stdout(io.StringIO()) as printed, suppress(SystemExit):
        main([*line.split(), "--json"])
    return json.loads(printed.getvalue())


def write_inputs():
    dataset = tiny_dataset(items=20, users=40)
    rows = [
        f"{user},{item},{1_700_000_000 + 60 * n}"
        for user, items in dataset.sequences.items()
        for n, item in enumerate(items)
    ]
    Path("log.csv").write_text("\n".join(["user,item,timestamp", *rows, ""]))
    titles = [f"{item},{title}" for item, title in dataset.titles.items()]
    Path("items.csv").write_text("\n".join(["item,title", *titles, ""]))
    for name, text in SETTINGS.items():
        Path(name).write_text(f"format_version = 1\n{text}\n")


def record():
    write_inputs()
    edge_rec("prepare log.csv --items items.csv --min-count 2 --out dataset")
    for name, line in CHECKPOINTS.items():
        if name == "untuned":  # A model from elsewhere has no record, and so no repeat term.
            shutil.copytree("checkpoints/title", name, ignore=shutil.ignore_patterns("edge_rec*"))
        edge_rec(f"{line} --data dataset --out checkpoints/{name}")
        edge_rec(f"convert checkpoints/{name} --data dataset --quant f32 --out gguf/{name}.gguf")
        edge_rec(f"eval gguf/{name}.gguf --data dataset --users 8 --threads 1 --out runs/{name}")
    shutil.rmtree("untuned")
    Path("new-items.csv").write_text("item,title\n99,Halo 3\n")
    Path("withdrawn.txt").write_text("3\n")
    edge_rec(COMMANDS["update"].replace("new/", "gguf/"))
    edge_rec("eval gguf/updated.gguf --data dataset --users 8 --threads 1 --out runs/updated")
    edge_rec("prepare log.csv --items items.csv --min-count 2 --hold-out order --out orders")
    edge_rec("eval markov --data orders --cutoffs 1,10 --out runs/orders")
    edge_rec("eval markov --data dataset --out runs/markov")
    edge_rec("score runs/markov/users.jsonl --data dataset --out runs/scored")
    edge_rec("time runs/atomic runs/factored --data dataset --rounds 6")
    edge_rec("run study.toml --out study")
    edge_rec("run study.toml --out study --pack pack")
    Path("study/report.html").unlink()

    keys = {name: sorted(key_paths(edge_rec(line))) for name, line in COMMANDS.items()}
    shutil.rmtree("new")
    Path("surface.json").write_text(json.dumps({"flags": flags(), "keys": keys}, indent=1) + "\n")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True)
    os.chdir(sys.argv[1])
    record()
