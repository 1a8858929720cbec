"""How many tokens a second does fine-tuning take, on the next token and from the teacher?

    python benchmarks/tuning_speed.py HuggingFaceTB/SmolLM2-135M instruments out/small

Each way runs for the same time, with LoRA of rank 16 and one token an item.
"""

import tempfile
import time
from pathlib import Path

import typer
from numpy.random import Generator

from edge_rec.data.sources import load_dataset
from edge_rec.distill.examples import Example
from edge_rec.distill.loop import Trainer
from edge_rec.prompts.options import PromptOptions
from edge_rec.training.options import TrainOptions
from edge_rec.training.plan import plan_training
from edge_rec.training.recipe import FineTuneRecipe, built_in_fine_tuning
from edge_rec.training.train import train


def main(base: str, data: str, teacher: str, minutes: float = 1.5) -> None:
    learn, steps = Trainer._learn, []

    def timed(trainer: Trainer, batch: list[Example], rng: Generator) -> float:
        began = time.perf_counter()
        loss = learn(trainer, batch, rng)
        steps.append((sum(len(example.tokens) for example in batch), time.perf_counter() - began))
        return loss

    Trainer._learn = timed  # type: ignore[method-assign, assignment]
    ways = {
        "next token": (FineTuneRecipe(lora_rank=16), None),
        "from the teacher": (built_in_fine_tuning(), teacher),
    }
    for name, (recipe, small) in ways.items():
        options = TrainOptions(base=base, teacher=small, minutes=minutes)
        plan = plan_training(
            load_dataset(data), PromptOptions().replace(item_format="atomic"), options, recipe
        )
        with tempfile.TemporaryDirectory() as folder:
            train(plan, Path(folder) / "tuned")
        tokens, seconds = map(sum, zip(*steps[1:], strict=True))
        print(f"{name}: {tokens / seconds:.0f} tokens a second, over {len(steps) - 1} steps")
        steps.clear()


if __name__ == "__main__":
    typer.run(main)
