"""A torch classifier of handwritten digits, which answers concurrent requests in batches.

Run this file for a demonstration. To keep it up, and POST it the 64 pixels of an image as a JSON list:

    skate serve run serve_batched:build --app-dir examples
"""

import json
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from starlette.requests import Request
from starlette.responses import JSONResponse
from torch import nn

from skate import serve

train_images, test_images, train_digits, test_digits = train_test_split(*load_digits(return_X_y=True), random_state=0)


@serve.deployment
class Digits:
    def __init__(self, net: nn.Module) -> None:
        self.net = net.eval()

    @serve.batch(max_batch_size=32, batch_wait_timeout_s=0.01)
    async def classify(self, images: list[torch.Tensor]) -> list[dict[str, int]]:
        """Each caller passes one image, and gets one answer."""
        with torch.inference_mode():
            digits = self.net(torch.stack(images)).argmax(1)
        return [{"digit": digit, "batch_size": len(images)} for digit in digits.tolist()]

    async def __call__(self, request: Request) -> dict[str, int] | JSONResponse:
        try:  # before it joins a batch, where it would fail its neighbours
            image = torch.tensor(await request.json(), dtype=torch.float32).reshape(64)
        except (TypeError, ValueError, RuntimeError):
            return JSONResponse({"error": "Send a JSON list of 64 numbers from 0 to 16."}, 422)
        return await self.classify(image)


def build() -> serve.Application:
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    images, digits = torch.tensor(train_images, dtype=torch.float32), torch.tensor(train_digits)
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(images), digits).backward()
        optimizer.step()
    return Digits.bind(net)


def ask(url: str, pixels: list[float]) -> dict:
    try:
        with urllib.request.urlopen(url, json.dumps(pixels).encode()) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as refusal:
        return json.load(refusal)


if __name__ == "__main__":
    serve.run(build(), port=0, logging_config={"enable_access_log": False})
    url = serve.get_url()
    with ThreadPoolExecutor(32) as clients:
        refused, *answers = clients.map(lambda pixels: ask(url, pixels), [[1, 2, 3], *test_images.tolist()])
    right = sum(answer["digit"] == digit for answer, digit in zip(answers, test_digits, strict=True))
    print(f"{right} of {len(answers)} right, in batches of up to {max(answer['batch_size'] for answer in answers)}")
    print(f"A bad image got: {refused['error']}")
    serve.shutdown()
