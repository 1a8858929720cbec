"""Each `--protocol` against a reference that is written from its project's evaluation, with
transformers' `generate`. The references use nothing of edge-rec.
"""

import json
import math
import random
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from edge_rec.evaluation.runs.folder import read_run
from tests.conversion.test_foreign_gguf import rewritten
from tests.support.datasets import write_dataset
from tests.support.models import CHATML, CODES, bpe_tokenizer, random_model, save, to_gguf
from tests.support.oracles import load_with_transformers
from tests.support.projects import (
    BEGIN,
    code_of,
    minionerec_files,
    openonerec_rows,
    request_with,
    their_checkpoint,
    write_openonerec,
)

pytestmark = pytest.mark.usefixtures("quick")
USERS = 8


@pytest.fixture(scope="module")
def shop(dataset):
    """150 items on 6 × 6 × 6 codes, so some codes are shared, and many belong to no item."""
    rng = random.Random(0)
    codes = {str(n): tuple(f"<{level}_{rng.randrange(6)}>" for level in "abc") for n in range(150)}
    sequences = {f"u{n}": tuple(rng.sample([*codes], rng.randint(7, 26))) for n in range(24)}
    twins = [i for i in codes if [*codes.values()].index(codes[i]) != int(i)]
    for user, twin in zip([*sequences][:4], twins, strict=False):
        sequences[user] = (*(item for item in sequences[user] if item != twin), twin)
    titles = {item: f"Thing {item}" for item in codes}
    return replace(dataset, sequences=sequences, codes=codes, titles=titles, descriptions={})


@pytest.fixture(scope="module")
def theirs(shop, shared):
    return their_checkpoint(shop, shared / "theirs", "llama")


@pytest.fixture(scope="module")
def their_gguf(theirs, shop, shared):
    """A file as llama.cpp's converter writes one, with no prompt and no catalogue."""
    return rewritten(to_gguf(theirs, shop, shared / "o.gguf", prompt=CODES), shared / "theirs.gguf")


@pytest.fixture(scope="module")
def reference(theirs):
    return load_with_transformers(theirs), AutoTokenizer.from_pretrained(theirs)


def beams_of(reference, text, count, allowed=None, **settings):
    """Return the texts and scores of `generate`'s beams. `allowed` takes the tokens written."""
    model, tokenizer = reference
    prompt = tokenizer(text, return_tensors="pt").input_ids
    start = prompt.shape[1]
    found = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        num_beams=count,
        num_return_sequences=count,
        prefix_allowed_tokens_fn=allowed and (lambda _, ids: allowed(tuple(ids[start:].tolist()))),
        return_dict_in_generate=True,
        output_scores=True,
        **{"eos_token_id": tokenizer.eos_token_id, "pad_token_id": 0} | settings,
    )
    return found.sequences[:, start:].tolist(), found.sequences_scores.numpy()


def figures(lists, targets, cutoffs):
    ranks = [
        own.index(target) if target in own else math.inf
        for own, target in zip(lists, targets, strict=True)
    ]
    means = {f"HR@{k}": np.mean([rank < k for rank in ranks]) for k in cutoffs}
    gains = {k: [1 / math.log2(rank + 2) if rank < k else 0 for rank in ranks] for k in cutoffs}
    return means | {f"NDCG@{k}": np.mean(gains[k]) for k in cutoffs}


def assert_same_figures(run, expected):
    assert max(expected.values()) > 0
    assert {name: run.summary["metrics"][name] for name in expected} == pytest.approx(expected)


def as_codes(shop, line):
    return [code_of(shop, item) if item in shop.codes else item for item in line["items"]]


def example(shop, path, end):
    path.write_text(request_with([code_of(shop, item) for item in "123"]) + end)
    return path


def test_minionerec(cli, shop, their_gguf, reference, tmp_path):
    test_file, tokenizer = minionerec_files(shop, tmp_path / "Amazon", USERS), reference[1]
    flags = ("--data", test_file, "--protocol", "minionerec")
    prompt = ("--prompt-example", example(shop, tmp_path / "prompt.txt", "\n\n"))
    shown = cli("eval", their_gguf, *flags, *prompt, "--out", tmp_path / "run")
    assert "minionerec protocol" in " ".join(shown.out.split()), shown.err
    run = read_run(tmp_path / "run")

    ending = [*tokenizer("\n", add_special_tokens=False).input_ids, tokenizer.eos_token_id]
    paths = {(*tokenizer.convert_tokens_to_ids([*code]), *ending) for code in shop.codes.values()}

    def allowed(written):
        return [path[len(written)] for path in paths if path[: len(written)] == written] or [0]

    lists, targets = [], []
    for user, items in [*shop.sequences.items()][:USERS]:
        text = request_with([code_of(shop, item) for item in items[:-1][-10:]]) + "\n"
        beams, scores = beams_of(reference, text, 50, allowed, length_penalty=0.0, max_new_tokens=5)
        lists.append(["".join(tokenizer.convert_ids_to_tokens(beam[:3])) for beam in beams])
        targets.append(code_of(shop, items[-1]))
        assert as_codes(shop, run.lines[user]) == lists[-1]
        np.testing.assert_allclose(run.lines[user]["scores"], scores, atol=1e-4)
    expected = figures(lists, targets, (1, 3, 5, 10, 20, 50))
    assert_same_figures(run, expected)
    assert any(target in own for own, target in zip(lists[:4], targets, strict=False)), "a twin"

    results = [{"output": f"{t}\n", "predict": own} for own, t in zip(lists, targets, strict=True)]
    (tmp_path / "result.json").write_text(json.dumps(results, indent=4))
    assert cli("score", tmp_path / "result.json", *flags, "--out", tmp_path / "scored").status == 0
    assert_same_figures(read_run(tmp_path / "scored"), expected)

    assert cli("eval", "popularity", "--data", test_file, "--out", tmp_path / "ours").status == 0
    assert cli("compare", tmp_path / "run", tmp_path / "ours").refused("--protocol")
    assert cli("eval", their_gguf, *flags, "--out", tmp_path / "r").refused("--prompt-example")
    stored = their_gguf.with_name("o.gguf")
    assert cli("eval", stored, *flags, "--out", tmp_path / "r").refused("--prompt-example")


def test_lc_rec(cli, shop, their_gguf, reference, tmp_path):
    tokenizer, item_of = reference[1], {code_of(shop, item): item for item in shop.codes}
    levels = [
        sorted({tokenizer.convert_tokens_to_ids(code[n]) for code in shop.codes.values()})
        for n in range(3)
    ] + [[tokenizer.eos_token_id]]
    lists, scores, sequences = {}, {}, {}
    for number, (user, items) in enumerate([*shop.sequences.items()][:USERS]):
        text = request_with([code_of(shop, item) for item in items[-20:]])
        beams, scores[user] = beams_of(
            reference, text, 20, lambda ids: levels[len(ids)], max_new_tokens=4, early_stopping=True
        )
        lists[user] = ["".join(tokenizer.convert_ids_to_tokens(beam[:3])) for beam in beams]
        # A random model has no hits, so each target is the last item with one of the listed codes.
        real = [item_of[code] for code in lists[user] if code in item_of]
        sequences[user] = (*items, real[number % len(real)])
    targets = [code_of(shop, items[-1]) for items in sequences.values()]
    expected = figures([*lists.values()], targets, (1, 5, 10))
    assert {*lists["u0"]} - {*item_of}, "a code that no item has"

    data = write_dataset(replace(shop, sequences=sequences), tmp_path / "data")
    flags = ("--data", data, "--protocol", "lc-rec")
    flags += ("--prompt-example", example(shop, tmp_path / "prompt.txt", "\n"))
    for engine in ("llama", "ggml"):
        out = tmp_path / engine
        assert cli("eval", their_gguf, *flags, "--engine", engine, "--out", out).status == 0
        assert_same_figures(run := read_run(out), expected)
        for user, line in run.lines.items():
            assert as_codes(shop, line) == lists[user]
            np.testing.assert_allclose(line["scores"], 4 * scores[user], atol=1e-4)
            own = line["scores"][line["items"].index(line["target"])]
            assert line["target_score"] == pytest.approx(own, abs=1e-4)
    shown = cli("prompt", their_gguf, *flags, "--user", "u0", "--json").json
    assert shown["text"] == request_with([code_of(shop, item) for item in sequences["u0"][-21:-1]])
    assert cli("eval", their_gguf, *flags, "--exclude-seen", "--out", out).refused("held")


def tuned(model, texts, tokenizer, steps):
    """Return the model after a few steps on whole texts, so that it writes something like them."""
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(steps):
        tokens = tokenizer(texts[step % len(texts)], return_tensors="pt").input_ids
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    return model


def test_openonerec(cli, shop, theirs, tmp_path):
    rows, tokenizer = openonerec_rows(shop, USERS), AutoTokenizer.from_pretrained(theirs)
    model = tuned(load_with_transformers(theirs), [answer for _, answer in rows], tokenizer, 16)
    folder = save(model, tokenizer, tmp_path / "tuned")
    flags = ("--data", write_openonerec(rows, tmp_path / "video_test.parquet"))
    assert (
        cli("convert", folder, *flags, "--quant", "f32", "--out", tmp_path / "m.gguf").status == 0
    )
    flags += ("--protocol", "openonerec", "--out", tmp_path / "run")
    assert "video-by-code" in " ".join(cli("eval", tmp_path / "m.gguf", *flags).out.split())
    run, found = read_run(tmp_path / "run"), {1: [], 32: []}
    for uid, (turns, answer) in enumerate(rows):
        messages = [{"role": role, "content": text} for role, text in turns]
        messages[-1]["content"] += "/no_think"
        text = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
        settings = {"max_new_tokens": 3, "length_penalty": 0.0, "eos_token_id": None}
        model.generation_config.eos_token_id = None
        beams, scores = beams_of(
            (model, tokenizer), text.removeprefix("<s>") + BEGIN, 32, **settings
        )
        codes = ["".join(tokenizer.convert_ids_to_tokens(beam)) for beam in beams]
        line, targets = run.lines[str(uid)], set(re.findall(r"begin\|>(.*?)<\|sid_end", answer))
        np.testing.assert_allclose(line["scores"], scores, atol=1e-4)
        pairs = zip(line["items"], codes, strict=True)
        assert all(own == code or "<token " in own for own, code in pairs)
        for k, shares in found.items():
            shares.append(len(targets.intersection(codes[:k])) / len(targets))
    expected = {f"Recall@{k}": np.mean(shares) for k, shares in found.items()}
    assert_same_figures(run, expected | {f"HR@{k}": np.mean(np.ceil(found[k])) for k in found})
    assert 0 < expected["Recall@32"] < run.summary["metrics"]["HR@32"]
    assert str(run.metric) == "Recall@32"

    # With their map, a listed code stands for its most popular video. Users watched video 1 or 2.
    def key(code):
        return sum(int(n) * 8192**p for p, n in enumerate(re.findall(r"\d+", code)[::-1]))

    codes = {code_of(shop, item) for item in shop.codes}
    videos = {
        key(c): [{"pid": 10 * key(c) + n, "count_after_downsample": n} for n in (1, 2)]
        for c in codes
    }
    watched = [
        [
            10 * key(c) + 1 + (uid + n) % 2
            for n, c in enumerate(re.findall(r"\|>(<a.*?)<\|", answer))
        ]
        for uid, (_, answer) in enumerate(rows)
    ]
    (tmp_path / "b" / "video").mkdir(parents=True)
    (tmp_path / "b" / "sid2pid.json").write_text(json.dumps(videos))
    by_pid = write_openonerec(rows, tmp_path / "b/video/video_test.parquet", videos=watched)
    assert (
        cli(
            "eval", tmp_path / "m.gguf", "--data", by_pid, *flags[2:4], "--out", tmp_path / "p"
        ).status
        == 0
    )
    shares = [
        len({10 * key(c) + 2 for c in line["items"] if c in codes} & {*own}) / len({*own})
        for line, own in ((run.lines[str(uid)], own) for uid, own in enumerate(watched))
    ]
    assert 0 < np.mean(shares) < expected["Recall@32"]
    assert_same_figures(read_run(tmp_path / "p"), {"Recall@32": np.mean(shares)})

    # Under edge-rec's own protocol too, each case is asked with its own prompt.
    assert cli("eval", tmp_path / "m.gguf", *flags[:2], "--out", tmp_path / "ours").status == 0
    for case, line in read_run(tmp_path / "ours").lines.items():
        assert line["target_score"] == pytest.approx(run.lines[case]["target_score"], abs=1e-4)


def longest_common(first, second):
    above = [0] * (len(second) + 1)
    for letter in first:
        row = [0]
        for at, other in enumerate(second):
            row.append(above[at] + 1 if letter == other else max(above[at + 1], row[at]))
        above = row
    return above[-1]


def ordered_as_llmrank_reads(text, titles):
    found = []
    for line in filter(None, text.split("\n")):
        number, dot, rest = line.partition(". ")
        name = rest if dot and number.isdigit() else line
        for title in titles:
            if title in name or name in title or longest_common(name, title) > 0.9 * len(title):
                found += [title] * (title not in found)
                break
    return found


def test_llmrank(cli, dataset, tmp_path):
    titles = {item: title for item, title in dataset.titles.items() if int(item) > 8}
    rng, users = random.Random(0), [f"u{n}" for n in range(4)]
    sequences = {user: tuple(rng.choices([*titles], k=53)) for user in users}
    shop = replace(dataset, titles=titles, sequences=sequences, codes={}, descriptions={})
    tokenizer = bpe_tokenizer(dataset)
    tokenizer.chat_template = CHATML
    listed = "".join(f"{n}. {title}\n" for n, title in enumerate([*titles.values()][:9], 1))
    model = random_model(len(tokenizer), hidden_size=32, num_attention_heads=2, num_hidden_layers=1)
    model = tuned(model, [f"assistant\n{listed}</s>"], tokenizer, 30)
    path = to_gguf(save(model, tokenizer, tmp_path / "c"), dataset, tmp_path / "o.gguf")

    def request(history, candidates):
        history, candidates = (
            [f"{n}. {titles[item]}" for n, item in enumerate(items)]
            for items in (history, candidates)
        )
        return f"My past:\n{history}\n\nOn offer:\n{candidates}\nPut them in order."

    (tmp_path / "prompt.txt").write_text(request(["9", "10"], ["11"]) + "\n")
    negatives = {user: rng.sample([*titles], len(titles)) for user in users}
    lines = (f"{user}\t{' '.join(items)}\n" for user, items in negatives.items())
    (tmp_path / "Tiny.random").write_text("".join(lines))
    flags = ("--data", write_dataset(shop, tmp_path / "data"), "--protocol", "llmrank")
    flags += ("--candidates", tmp_path / "Tiny.random")
    asking = ("--prompt-example", tmp_path / "prompt.txt", "--list-tokens", 48)
    outcome = cli(
        "eval", rewritten(path, tmp_path / "m.gguf"), *flags, *asking, "--out", tmp_path / "run"
    )
    assert "with other --list-tokens" in " ".join(outcome.out.split()), outcome.err
    run, lists, answers = read_run(tmp_path / "run"), [], []
    for user, (*history, target) in sequences.items():
        line = run.lines[user]
        assert sorted(line["candidates"]) == sorted(
            [target, *[item for item in negatives[user] if item != target][:19]]
        )
        turns = [{"role": "user", "content": request(history[-50:], line["candidates"])}]
        prompt = tokenizer.apply_chat_template(
            turns, add_generation_prompt=True, return_tensors="pt"
        )
        written = model.generate(**prompt, max_new_tokens=48, do_sample=False, pad_token_id=0)
        text = tokenizer.decode(written[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
        lists.append(ordered_as_llmrank_reads(text, [titles[item] for item in line["candidates"]]))
        assert line["text"] == text
        assert [titles[item] for item in line["items"]] == lists[-1]
        answers.append(json.dumps({"user": user, "text": text}) + "\n")
    expected = figures(lists, [titles[items[-1]] for items in sequences.values()], (1, 5, 10, 20))
    assert_same_figures(run, expected)
    assert len({run.lines[u]["candidates"].index(sequences[u][-1]) for u in users}) > 1

    assert cli("time", tmp_path / "run", *flags[:2], "--rounds", 6).status == 0
    (tmp_path / "answers.jsonl").write_text("".join(answers))
    assert (
        cli("score", tmp_path / "answers.jsonl", *flags, "--out", tmp_path / "scored").status == 0
    )
    assert_same_figures(read_run(tmp_path / "scored"), expected)


def test_the_documented_line_for_minionerec_reaches_a_verdict(cli, shop, theirs, tmp_path):
    test_file = minionerec_files(shop, tmp_path / "Amazon")
    flags = ("--data", test_file, "--protocol", "minionerec", "--out", tmp_path / "out", "--json")
    prompt = example(shop, tmp_path / "prompt.txt", "\n")
    result = cli("run", theirs, *flags, "--prompt-example", prompt).json
    files = [row for row in result["runs"] if row.get("file_bytes")]
    assert {"dense-q4_0", "od-llm-q8_0"} <= {row["name"] for row in files}
    assert not result["failed"]
    for row in files:
        assert (row["protocol"]["protocol"], row["protocol"]["beams"]) == ("minionerec", 50)
        assert (row["prompt"]["history"], row["prompt"]["terminator"]) == (10, "\n</s>")
