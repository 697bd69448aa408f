"""Reads a prompt in chunks, and then decodes with one compiled step."""

import numpy as np

import nuvec as nv

CHUNKS = (256, 64, 16)  # a row has the same bits in any chunk, so a few sizes serve prompts of all lengths


@nv.compile_mut
def read_chunk(cache, block, x, position):
    """One trace serves all layers, so the first token does not wait for a trace of the whole model."""
    cache.offset.assign(position)
    return block(x, cache)


@nv.compile_mut
def decode(caches, model, token, position):
    for cache in caches:
        cache.offset.assign(position)
    return model(token, caches)[0, 0]


class Generator:
    """Continues prompts. What a prompt shares with the text before it is not read again."""

    def __init__(self, model, context=4096, temperature=0.0, top_k=None, top_p=None):
        def choose(logits):
            if temperature == 0:
                return logits.argmax()
            return nv.random.categorical(logits / temperature, top_k=top_k, top_p=top_p)

        self.model, self.context, self.choose = model, min(context, model.config.context), nv.compile(choose)
        self.caches = model.make_caches(self.context + CHUNKS[-1])  # with room for a chunk's padding
        self.tokens = []  # those in the caches

    def read(self, prompt):
        """The logits of the token after the prompt."""
        if not 0 < len(prompt) <= self.context:
            raise ValueError(f"the prompt has {len(prompt)} tokens, and must have from 1 to {self.context}")
        pairs = enumerate(zip(self.tokens, prompt, strict=False))
        del self.tokens[next((place for place, (old, new) in pairs if old != new), len(prompt) - 1) :]
        while rest := prompt[len(self.tokens) :]:
            size = next(size for size in CHUNKS if size < len(rest) + CHUNKS[-1])
            count = min(size, len(rest))
            x = self.model.embed(np.pad(rest[:count], (0, size - count))[None])
            for block, cache in zip(self.model.layers, self.caches, strict=True):
                x = read_chunk(cache, block, x, np.int64(len(self.tokens)))
            self.tokens += rest[:count]
        return self.model.logits(x[0, count - 1])

    def step(self, token):
        """The logits of the token after this one."""
        logits = decode(self.caches, self.model, np.array([[token]]), np.int64(len(self.tokens)))
        self.tokens.append(token)
        return logits

    def stream(self, prompt):
        """Yields tokens until the context is full."""
        yield (token := self.choose(self.read(prompt)).item())
        while len(self.tokens) < self.context:
            yield (token := self.choose(self.step(token)).item())
