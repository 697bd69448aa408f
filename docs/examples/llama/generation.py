"""Reads a prompt in chunks, and then decodes a token at a time. No position or length needs a trace of its own."""

import copy

import numpy as np

import nuvec as nv

CHUNK = 256  # tokens, which bounds the memory. A row has the same bits in any chunk
LAYERS_PER_CALL = 5  # in decoding. Like layers share a trace, and one of the whole model would take seconds to make


@nv.compile_mut(shapeless=True)
def run_blocks(caches, blocks, x, position):
    for cache, block in zip(caches, blocks, strict=True):
        cache.offset.assign(position)  # a new prompt may go back
        x = block(x, cache)
    return x


class Generator:
    """Continues prompts. What a prompt shares with the text before it is not read again."""

    def __init__(self, model, context=4096, temperature=0.0, top_k=None, top_p=None):
        def choose(logits):
            if temperature == 0:
                return nv.where(nv.isnan(logits).any(), -1, logits.argmax())
            return nv.random.categorical(logits / temperature, top_k=top_k, top_p=top_p)

        self.model, self.context, self.choose = model, min(context, model.config.context), nv.compile(choose)
        self.caches = model.make_caches(self.context)
        ends = copy.copy(model)
        ends.layers = []  # a compiled call checks all of the model that it is given
        self.embed, self.logits = nv.compile(ends.embed, shapeless=True), nv.compile(lambda x: ends.logits(x[0, 0]))
        self.tokens = []  # those in the caches

    def _features(self, tokens):
        x, position = self.embed(np.array([tokens])), np.array(len(self.tokens))
        layers_per_call = 1 if tokens[1:] else LAYERS_PER_CALL
        for first in range(0, len(self.caches), layers_per_call):
            part = slice(first, first + layers_per_call)
            x = run_blocks(self.caches[part], self.model.layers[part], x, position)
        self.tokens += tokens
        return x

    def read(self, prompt):
        """The logits of the token after the prompt."""
        if not 0 < len(prompt) <= self.context:
            raise ValueError(f"the prompt has {len(prompt)} tokens, and must have from 1 to {self.context}")
        pairs = enumerate(zip(self.tokens, prompt, strict=False))
        del self.tokens[next((place for place, (old, new) in pairs if old != new), len(prompt) - 1) :]
        while chunk := prompt[len(self.tokens) :][:CHUNK]:
            x = self._features(chunk)
        return self.logits(x[:, -1:])

    def step(self, token):
        """The logits of the token after this one."""
        return self.logits(self._features([token]))

    def stream(self, prompt):
        """Yields tokens until the context is full."""
        logits = self.read(prompt)
        while (token := self.choose(logits).item()) >= 0:
            yield token
            if len(self.tokens) == self.context:
                return
            logits = self.step(token)
        raise ValueError("the model's logits are NaN, so its weights are damaged or its activations overflow")
