"""Chat with a language model of the Llama family: Llama, SmolLM, Mistral or Qwen.

    python docs/examples/chat.py
    python docs/examples/chat.py --format 4bit "Why is the sky blue?"
    python docs/examples/chat.py --model model-q8_0.gguf

It needs nuvec's `models` extra. `--model` names a model on the hub, a folder of Hugging Face's or MLX's, or a GGUF
file.
"""

import argparse
import sys
from itertools import islice

from llama import loading
from llama.generation import Generator
from llama.text import load_text

import nuvec as nv


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def temperature(text):
    if not 0 <= float(text) < nv.inf:
        raise ValueError(text)
    return float(text)


def parsed(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("message", nargs="?", help="answer this and stop; without it, each line of input is a turn")
    parser.add_argument("--model", default=loading.MODEL)
    parser.add_argument("--format", choices=loading.FORMATS, help="of the weights; the default is the file's own")
    parser.add_argument("--group-size", type=int, choices=(32, 64, 128), default=32, help="for 8bit and 4bit")
    parser.add_argument("--system", help="a system message")
    parser.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    parser.add_argument("--tokens", type=positive, default=512, help="the most for one reply")
    parser.add_argument("--context", type=positive, default=4096, help="older turns are forgotten beyond it")
    parser.add_argument("--temperature", type=temperature, default=0.6, help="0 always takes the likeliest token")
    parser.add_argument("--top-k", type=positive, default=40)
    parser.add_argument("--top-p", type=float, default=0.9)
    parser.add_argument("--seed", type=int)
    return parser.parse_args(arguments)


def turns():
    try:
        while True:
            if (line := input("> " if sys.stdin.isatty() else "")).strip():
                yield line
    except EOFError:
        return


def chat(options):
    path = loading.find(options.model)
    model, text = loading.load_model(path, options.format, options.group_size), load_text(path)
    generator = Generator(model, options.context, options.temperature, options.top_k, options.top_p)
    system = [{"role": "system", "content": options.system}] if options.system else []
    history: list[dict[str, str]] = []
    room = generator.context - min(options.tokens, generator.context // 2)  # the rest is for the reply

    def answer(message):
        """The conversation after this turn, without the old turns that no longer fit."""
        f"{message}{options.system}".encode()  # names any bytes that were not text
        kept = [*history, {"role": "user", "content": message}]
        prompt = text.tokenizer.encode(message).ids if options.raw else text.prompt(system + kept)
        while len(prompt) > room and len(kept) > 1 and not options.raw:
            del kept[:2]
            prompt = text.prompt(system + kept)
        reply = ""
        for piece in text.pieces(islice(generator.stream(prompt), options.tokens)):
            print(piece, end="", flush=True)
            reply += piece
        print()
        return [*kept, {"role": "assistant", "content": reply}]

    for message in turns() if options.message is None else [options.message]:
        try:
            history = answer(message)
        except ValueError as error:
            if options.message is not None or not sys.stdin.isatty():
                raise
            print(f"error: {error}", file=sys.stderr)  # a person can try again, and keeps the conversation


def main(arguments=None):
    options = parsed(arguments)
    if options.seed is not None:
        nv.random.seed(options.seed)
    try:
        chat(options)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
