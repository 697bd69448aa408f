"""A model's own tokenizer and chat template."""

import json
from dataclasses import dataclass
from datetime import datetime

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

import nuvec as nv
from llama.configs import require
from llama.loading import read_json

# A GGUF file only names the rule by which text is split into words.
WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|NUMBER|"
WORDS += r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
SPLITS = {"gpt-2": None, "smollm": None, "llama-bpe": r"\p{N}{1,3}", "qwen2": r"\p{N}"}
BREAK = "\udc00"  # no text holds half of a surrogate pair
CONTROL, USER_DEFINED = 3, 4  # GGUF's types of token
ENDS = ("<|eot_id|>", "<|im_end|>", "<|endoftext|>", "<|end_of_text|>")  # a GGUF file may list only one of its own


@dataclass
class Text:
    tokenizer: Tokenizer
    template: str | None
    special: dict  # such as bos_token, for the template
    ends: set  # the tokens that end a reply

    def prompt(self, messages):
        """The tokens of a conversation, up to where the model's reply begins."""
        if not self.template:
            raise ValueError("the model has no chat template; choose one that was tuned for chat, or pass --raw")

        def refuse(reason):
            raise TemplateError(reason)

        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        jinja.globals |= {"raise_exception": refuse, "strftime_now": datetime.now().strftime, **self.special}
        plain = [{**message, "content": self._as_text(message["content"])} for message in messages]
        try:
            text = jinja.from_string(self.template).render(messages=plain, add_generation_prompt=True)
        except Exception as error:  # a template is a program, and can fail in any way
            raise ValueError(f"the model's chat template fails: {error}") from None
        return [x for part in text.split(BREAK) for x in self.tokenizer.encode(part, add_special_tokens=False).ids]

    def _as_text(self, content):
        """Breaks up the names of control tokens, so that a message cannot end its own turn."""
        for token in self.tokenizer.get_added_tokens_decoder().values():
            if token.special:
                content = content.replace(token.content, token.content[0] + BREAK + token.content[1:])
        return content

    def pieces(self, tokens):
        """Yields the text of a reply as it comes. A character may take several tokens."""
        decoder = decoders.DecodeStream(skip_special_tokens=True)
        for token in tokens:
            if token in self.ends:
                return
            yield decoder.step(self.tokenizer, token) or ""


def load_text(path):
    try:
        if path.is_dir():
            return from_folder(path)
        return from_gguf(nv.load(path, rename={"": None}, return_metadata=True)[1])
    except KeyError as error:
        raise ValueError(f"the tokenizer of {path} lacks {error}") from None


def from_folder(folder):
    def optional(name):
        return read_json(folder / name) if (folder / name).exists() else {}

    tokenizer = Tokenizer.from_buffer((folder / "tokenizer.json").read_bytes())
    tokenizer.no_truncation()
    tokenizer.no_padding()
    settings, template_file = optional("tokenizer_config.json"), folder / "chat_template.jinja"
    template = template_file.read_text("utf-8-sig") if template_file.exists() else settings.get("chat_template")
    if isinstance(template, list):
        template = {each["name"]: each["template"] for each in template}.get("default")
    named = {key: token for key, token in settings.items() if key.endswith("_token") and token}
    special = {key: token["content"] if isinstance(token, dict) else token for key, token in named.items()}
    ends = {tokenizer.token_to_id(special.get("eos_token", ""))}
    for name in ("config.json", "generation_config.json"):
        listed = optional(name).get("eos_token_id")
        ends.update(listed if isinstance(listed, list) else [listed])
    return Text(tokenizer, template, special, ends)


def from_gguf(metadata):
    found = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    require("tokenizer", found.get("model"), ("gpt2", "llama"))
    tokens = found["tokens"]
    ids = {token: number for number, token in enumerate(tokens)}
    tokenizer = byte_pairs(found, ids) if found["model"] == "gpt2" else sentence_pieces(found, ids)
    added = [pair for pair in zip(tokens, found["token_type"], strict=True) if pair[1] in (CONTROL, USER_DEFINED)]
    tokenizer.add_tokens([AddedToken(token, special=kind == CONTROL, normalized=False) for token, kind in added])
    special = {f"{name}_token": tokens[found[key]] for name in ("bos", "eos") if (key := f"{name}_token_id") in found}
    if found.get("add_bos_token", found["model"] == "llama" or found.get("pre") == "llama-bpe"):
        first = [(special["bos_token"], found["bos_token_id"])]
        tokenizer.post_processor = processors.TemplateProcessing([special["bos_token"], "$A"], special_tokens=first)
    ends = {found.get(f"{name}_token_id") for name in ("eos", "eot", "eom")} | set(map(ids.get, ENDS))
    return Text(tokenizer, metadata.get("tokenizer.chat_template"), special, ends)


def byte_pairs(found, ids):
    require("pre-tokenizer", rule := found.get("pre"), SPLITS)
    merges = [tuple(pair.split(" ")) for pair in found["merges"]]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=rule == "llama-bpe"))
    digits = SPLITS[rule]
    steps: list[pre_tokenizers.PreTokenizer] = []
    steps += [pre_tokenizers.Digits(individual_digits=True)] if rule == "smollm" else []
    steps += [pre_tokenizers.Split(Regex(WORDS.replace("NUMBER", digits)), "isolated")] if digits else []
    steps += [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not digits)]
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    return tokenizer


def sentence_pieces(found, ids):
    """SentencePiece merges first the pair whose result has the highest score."""
    best_first = sorted(ids, key=lambda token: -found["scores"][ids[token]])
    pairs = ((token[:cut], token[cut:]) for token in best_first for cut in range(1, len(token)))
    merges = [(left, right) for left, right in pairs if left in ids and right in ids]
    tokenizer, prefix = Tokenizer(models.BPE(ids, merges, byte_fallback=True)), found.get("add_space_prefix", True)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁")] * prefix + [normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * prefix)
    return tokenizer
