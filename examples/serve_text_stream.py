"""A small language model from Hugging Face, which streams its answer as it writes it.

Run this file for a demonstration, perhaps with a model's name or folder as its argument. To keep it up:

    skate serve run serve_text_stream:build --app-dir examples model=HuggingFaceTB/SmolLM2-135M-Instruct
    curl -N localhost:8000 -d 'Why is ice slippery?'
"""

import asyncio
import codecs
import sys
import threading
import urllib.request
from collections.abc import AsyncIterator

from starlette.requests import Request
from starlette.responses import PlainTextResponse

from skate import serve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, ANSWER_TOKENS = 512, 60


@serve.deployment(max_ongoing_requests=2)
class Writer:
    def __init__(self, name: str) -> None:
        from transformers import AutoModelForCausalLM, AutoTokenizer  # here, since only replicas need them

        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")

    async def __call__(self, request: Request) -> AsyncIterator[str] | PlainTextResponse:
        prompt = (await request.body()).decode(errors="replace")
        if self.tokenizer.chat_template:
            chat = [{"role": "user", "content": prompt}]
            prompt = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        inputs = self.tokenizer(prompt, return_tensors="pt")
        if not 0 < inputs.input_ids.numel() <= PROMPT_TOKENS:
            return PlainTextResponse(f"POST a prompt of 1 to {PROMPT_TOKENS} tokens.", 422)
        return self.write(inputs)

    async def write(self, inputs: dict) -> AsyncIterator[str]:
        from transformers import AsyncTextIteratorStreamer

        words = AsyncTextIteratorStreamer(self.tokenizer, skip_prompt=True, skip_special_tokens=True)
        unwanted = threading.Event()

        def generate() -> None:
            stop = [lambda *_, **__: unwanted.is_set()]
            try:
                self.model.generate(**inputs, max_new_tokens=ANSWER_TOKENS, streamer=words, stopping_criteria=stop)
            except Exception:
                words.end()
                raise

        writing = asyncio.create_task(asyncio.to_thread(generate))
        try:
            async for text in words:
                yield text
        finally:  # also when the client leaves, which cancels the request but cannot stop a thread
            unwanted.set()
            await writing


def build(args: dict[str, str]) -> serve.Application:
    return Writer.bind(args.get("model", MODEL))


if __name__ == "__main__":
    serve.run(build({"model": sys.argv[1]} if sys.argv[1:] else {}), port=0)
    with urllib.request.urlopen(serve.get_url(), b"What is the capital of France?") as reply:
        for text in codecs.iterdecode(iter(reply.read1, b""), "utf-8"):
            print(text, end="", flush=True)
    print()
    serve.shutdown()
