"""Batch inference: tasks clean up reviews while an actor scores them with a model from Hugging Face.

It uses a GPU if there is one. An argument names another model, or a model's folder.
"""

import html
import sys
from typing import Any

import numpy as np

import skate
from skate import data

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
REVIEWS = (
    "Sharp blades &amp; a  snug fit. I love them.",
    "The laces snapped on the first day.",
    "Wonderful ice, and friendly staff.",
    "Cold, crowded &amp;  far too expensive.",
)


def clean(row: dict[str, Any]) -> dict[str, Any]:
    return {"text": " ".join(html.unescape(row["item"]).split())}


class Classifier:
    """Each actor loads the model once."""

    def __init__(self, name: str) -> None:
        from transformers import pipeline  # here, since only the actors need it

        self.classify = pipeline("text-classification", name, device=0 if skate.get_gpu_ids() else "cpu")

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, Any]:
        verdicts = self.classify(batch["text"].tolist(), batch_size=len(batch["text"]), truncation=True)
        return batch | {name: [verdict[name] for verdict in verdicts] for name in ("label", "score")}


if __name__ == "__main__":
    skate.init()
    reviews = data.from_items(REVIEWS * 50).map(clean)
    scored = reviews.map_batches(
        Classifier,
        fn_constructor_args=sys.argv[1:] or [MODEL],
        batch_size=32,
        num_gpus=min(1, skate.cluster_resources().get("GPU", 0)),
        concurrency=1,
    ).materialize()
    for row in scored.take(len(REVIEWS)):
        print(f"{row['label']:9}{row['score']:.3f}  {row['text']}")
    print(scored.stats())
