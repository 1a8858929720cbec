"""Files laid out as other projects publish them, with prompts in words of our own."""

import csv
import json

import polars

from tests.support.models import CHATML, bpe_tokenizer, random_checkpoint

THINKING_CHAT = CHATML + "{% if not enable_thinking %}<think></think>\n{% endif %}"
BEGIN, END = "<|sid_begin|>", "<|sid_end|>"


def code_of(dataset, item):
    return "".join(dataset.codes[item])


def request_with(codes):
    return f"Go on with this list.  \n\n## Bought:\n{', '.join(codes)}. What is next?\n\n## Next:"


def minionerec_files(dataset, root, test_users=12):
    """Write train/, valid/, test/ and info/, and return the test file. Each has whole histories."""
    for part, at in (("train", -3), ("valid", -2), ("test", -1)):
        (root / part).mkdir(parents=True)
        with (root / part / "Tiny_5_2016.csv").open("w", newline="") as file:
            rows = csv.writer(file)
            rows.writerow(["user_id", "history_item_id", "item_id", "history_item_sid", "item_sid"])
            for user, items in [*dataset.sequences.items()][: test_users if at == -1 else None]:
                history, target = items[:at], items[at]
                codes = [code_of(dataset, item) for item in history]
                rows.writerow([user, [*map(int, history)], target, codes, code_of(dataset, target)])
    (root / "info").mkdir()
    lines = (f"{code_of(dataset, i)}\t{dataset.titles[i]}\t{i}\n" for i in dataset.items)
    (root / "info" / "Tiny_5_2016.txt").write_text("".join(lines))
    return root / "test" / "Tiny_5_2016.csv"


def openonerec_rows(dataset, users):
    """Return (messages, answer) for each user: two wordings, and three targets."""
    rows = []
    for number, items in enumerate([*dataset.sequences.values()][:users]):
        marked = [BEGIN + code_of(dataset, item) + END for item in items]
        request = ("Seen: {}", "They saw {} and then left. Next?")[number % 2]
        turns = [("system", "You pick videos."), ("user", request.format("".join(marked[:-3])))]
        rows.append((turns, "".join(marked[-3:])))
    return rows


def write_openonerec(rows, path, *, as_json=True, videos=None):
    cell = json.dumps if as_json else lambda value: value
    messages = [
        cell([{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns])
        for turns, _ in rows
    ]
    metadata = [
        cell({"answer": answer, "uid": uid} | ({"answer_pid": videos[uid]} if videos else {}))
        for uid, (_, answer) in enumerate(rows)
    ]
    polars.DataFrame({"messages": messages, "metadata": metadata}).write_parquet(path)
    return path


def their_checkpoint(dataset, folder, model_type="qwen2", **settings):
    tokenizer = bpe_tokenizer(dataset)
    tokenizer.add_tokens([BEGIN, END], special_tokens=True)
    tokenizer.chat_template = THINKING_CHAT
    return random_checkpoint(folder, dataset, model_type, tokenizer, **settings)
