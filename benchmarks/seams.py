"""The share of resumed answers that equal the uncut ones: `python -m benchmarks.seams [URL]`."""

import argparse
import asyncio
from contextlib import AsyncExitStack

from tests.support import blocks, judge
from tests.support.cutter import cutting
from tests.support.gateway import CHAT, Lab, until
from tests.support.llamacpp import llama_server

COMPLETIONS = "/v1/completions"
PROMPTS = (
    "Repeat exactly: 🙂🙂🙂 🚀🚀🚀 🌊🌊🌊",
    "Repeat exactly: 你好世界今天天气很好",
    "Write a Python function that adds two numbers. Only code.",
    "List three fruits, with a blank line between them.",
    "Describe the sea.",
)
# For each kind of stream: its path, and how many events come before its first token.
KINDS = {
    "chat": (CHAT, 1),
    "completion": (COMPLETIONS, 0),
    "ids": (COMPLETIONS, 0),
    "messages": (blocks.MESSAGES, 2),
    "responses": (blocks.RESPONSES, 4),
}


def request(kind, prompt, tokens):
    path = KINDS[kind][0]
    if path in (blocks.MESSAGES, blocks.RESPONSES):
        return blocks.request(path, prompt, tokens)
    body = {"stream": True, "max_tokens": tokens, "stream_options": {"include_usage": True}}
    if path == CHAT:
        return body | {"messages": [{"role": "user", "content": prompt}]}
    return (
        body
        | {"prompt": f"Q: {prompt}\nA:"}
        | ({"return_token_ids": True} if kind == "ids" else {})
    )


async def measure(gateway, cutter, kind, options):
    path, opening = KINDS[kind]
    resumed = lost = continued = equal = 0

    async def ask(body):
        stream = (await gateway.client.post(path, json=body, timeout=600)).raise_for_status().text
        return judge.hear(stream) if path in (CHAT, COMPLETIONS) else blocks.hear(path, stream)

    for prompt in PROMPTS:
        body = request(kind, prompt, options.tokens) | {"temperature": 0, "model": options.model}
        uncut = await ask(body)
        for after in options.after:
            cutter.cut_after, cutter.passed = opening + after, []
            heard = await ask(body)
            if len(cutter.passed) > 1 or heard.error:  # a short answer ends before its break
                resumed += 1
                lost += bool(heard.error)
                continued += cutter.passed[-1].request != cutter.passed[0].request
                is_equal = (heard.text, heard.reasoning) == (uncut.text, uncut.reasoning)
                equal += is_equal
                if options.verbose and not is_equal:
                    print(f"  {uncut.text!r}\n  {heard.text!r} {heard.error}")
    print(f"{kind:<12}{resumed:>8}{continued:>11}{lost:>6}{equal:>7}", flush=True)


async def run(options):
    async with AsyncExitStack() as stack:
        url = options.url or stack.enter_context(llama_server()).url
        cutter = await stack.enter_async_context(cutting(url))
        gateway = await Lab(stack).gateway(cutter, breaker={"threshold": 10**6}, poll_interval=1)
        await until(lambda: gateway.status().replicas[0].state == "ready")
        print(f"{'stream':<12}{'broken':>8}{'continued':>11}{'lost':>6}{'equal':>7}")
        for kind in options.kinds:
            await measure(gateway, cutter, kind, options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", help="an engine; without one, llama.cpp is started")
    parser.add_argument("--model", help="needed if the engine serves several")
    parser.add_argument("--tokens", type=int, default=18, help="the most in an answer")
    parser.add_argument("--after", type=int, nargs="+", default=[2, 4, 6, 9], help="token events")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--verbose", action="store_true", help="print the answers that differ")
    asyncio.run(run(parser.parse_args()))
