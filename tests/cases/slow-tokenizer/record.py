"""Saves a slow LlamaTokenizer with added codes, and the ids that it gives, under transformers 4.

python record.py 4.33          # with transformers 4.33.3
python record.py 4.46          # with transformers 4.46.3
python record.py 4.46-not-legacy
"""

import json
import sys
from pathlib import Path

from transformers import LlamaTokenizer

HERE = Path(__file__).parent
PROMPTS = [
    ("The user bought items {history} in order.\n\n### Response:", ", "),
    ("{history}", ""),
    ("Bought: {history}, then:\n", " "),
]
HISTORY, ANSWER = ["<a_0><b_0><c_1>", "<a_0><b_1><c_2>"], "<a_0><b_0><c_2>"

folder = HERE / sys.argv[1]
options = {"legacy": False} if "not-legacy" in folder.name else {}
tokenizer = LlamaTokenizer(str(HERE / "tokenizer.model"), **options)
tokenizer.add_tokens([f"<{level}_{n}>" for level in "abc" for n in range(4)])
tokenizer.save_pretrained(folder)
(folder / "tokenizer.model").unlink()
recorded = []
for template, separator in PROMPTS:
    text = template.format(history=separator.join(HISTORY)) + ANSWER
    ids = tokenizer(text).input_ids
    recorded.append({"template": template, "separator": separator, "ids": ids})
(folder / "recorded.json").write_text(json.dumps(recorded) + "\n")
