"""Draws tokenizer folders at random, for tokenizer_differential_spec.lua:  tokenizer_cases.py FOLDER COUNT SEED

Case N is FOLDER/N, and FOLDER/N.plain has its tokenizer.json alone. FOLDER/cases.json has the texts to encode and the
ids to decode for each.
"""
import json
import random
import shutil
import sys
from pathlib import Path

from tokenizers import Tokenizer

FIXTURES = Path(__file__).parent.parent / "fixtures" / "tokenizers"
MODELS = {style: json.loads((FIXTURES / style / "tokenizer.json").read_text(encoding="utf-8"))
          for style in ("gpt2", "llama3", "splits", "llama2", "mistral", "metaspace")}

MODEL_TYPES = ("llama mistral qwen2 qwen3 mixtral qwen2_moe qwen3_moe olmoe granitemoe llama olmoe gpt_oss gemma3_text "
               "qwen3_5_moe minimax_m2 deepseek_v3 gpt2").split()
CLASSES = ("PreTrainedTokenizerFast TokenizersBackend PreTrainedTokenizer GPT2Tokenizer GPT2TokenizerFast "
           "GPTNeoXTokenizer GPTNeoXTokenizerFast LlamaTokenizer LlamaTokenizerFast Qwen2Tokenizer Qwen2TokenizerFast "
           "Qwen3_5Tokenizer GemmaTokenizer BloomTokenizerFast").split()
STANDARD = "bos_token eos_token unk_token sep_token pad_token cls_token mask_token".split()
TOKENS = ["<s>", "</s>", "<unk>", "<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "<PAD>", "[x]", "the",
          "The", "e", "ab", "abc", "é", "ﬁn", " <sp>", "a b", "  ", "\n", "▁<x>", "<|padding|>", "<eos>", "日本",
          "<0x41>", "12"]
WORDS = TOKENS + [" ", " ", " ", "\t", "\r\n", "hello", " world", "router", "'s", "'LL", "2025", "3.14", "...", "?!",
                  "_", "e\u0301", "İ", "ß", "😀", "\u00a0", "\u3000", "▁", "Ġ", "²", "x", "\ufffd", "$", "\u200d", "Ⅷ",
                  "Σ"]
PATTERNS = [r"\s+", r"\p{N}{1,3}", r"\w+|[^\w\s]+", r" ?\p{L}+", r"(?i:'s|'ll)|\s+(?!\S)", r"[.?!]", r"e*", r"^\s"]
BEHAVIORS = ["Isolated", "Removed", "MergedWithPrevious", "MergedWithNext", "Contiguous"]


def surviving_tokens(normalizer) -> list:
    """The tokenizers package fills the memory if an added token is normalized to nothing."""
    empty = {"normalizer": normalizer, "model": {"type": "BPE", "vocab": {}, "merges": []}}
    normalizer = Tokenizer.from_str(json.dumps(empty)).normalizer
    return [token for token in TOKENS if normalizer is None or normalizer.normalize_str(token)]


class Draw(random.Random):
    tokens = TOKENS

    def chance(self, probability: float = 0.5) -> bool:
        return self.random() < probability

    def several(self, draw, most: int) -> list:
        return [draw() for _ in range(self.randint(0, most))]

    def sequence(self, members: str, steps: list):
        return steps[0] if len(steps) == 1 and self.chance() else {"type": "Sequence", members: steps}

    def pattern(self) -> dict:
        return self.choice([{"Regex": self.choice(PATTERNS)}, {"String": self.choice([" ", "e", ".", "▁", "ab"])}])

    def metaspace(self) -> dict:
        return {"type": "Metaspace", "replacement": "▁", "split": self.chance(),
                "prepend_scheme": self.choice(["always", "first", "first", "never"])}

    def byte_level(self) -> dict:
        return {"type": "ByteLevel", "add_prefix_space": self.chance(), "trim_offsets": True,
                "use_regex": self.chance()}

    def normalizer(self) -> dict:
        return self.choice([
            {"type": self.choice(["NFC", "NFD", "NFKC", "NFKD"])}, {"type": "Lowercase"},
            {"type": "Prepend", "prepend": "▁"},
            {"type": "Strip", "strip_left": self.chance(), "strip_right": self.chance()},
            {"type": "Replace", "pattern": self.pattern(), "content": self.choice(["▁", "", " ", "ee"])}])

    def pre_tokenizer(self) -> dict:
        return self.choice([
            {"type": "Digits", "individual_digits": self.chance()}, {"type": "WhitespaceSplit"}, self.metaspace(),
            {"type": "Punctuation", "behavior": self.choice(BEHAVIORS)},
            {"type": "Split", "pattern": self.pattern(), "behavior": self.choice(BEHAVIORS),
             "invert": self.chance(0.3)}])

    def decoder(self) -> dict:
        return self.choice([
            self.byte_level(), self.metaspace(), {"type": "ByteFallback"}, {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": self.randint(0, 2), "stop": 0},
            {"type": "Replace", "pattern": self.pattern(), "content": " "}])

    def post_processor(self):
        text, special = {"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "t", "type_id": 0}}
        single = self.choice([[text], [special, text], [text, special], [special, text, special]])
        tokens = {"t": {"id": "t", "ids": [self.randrange(9)], "tokens": ["t"]}} if len(single) > 1 else {}
        template = {"type": "TemplateProcessing", "single": single, "special_tokens": tokens,
                    "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}]}
        roberta = {"type": "RobertaProcessing", "sep": ["s", 2], "cls": ["c", 1], "trim_offsets": True,
                   "add_prefix_space": False}
        return self.choice([None, template, roberta, self.byte_level(),
                            {"type": "Sequence", "processors": [self.byte_level(), template]}])

    def token(self, complete: bool = False, without: str = "") -> dict:
        odds = {"lstrip": 0.2, "rstrip": 0.2, "single_word": 0.15, "normalized": 0.4, "special": 0.5}
        flags = {name: self.chance(p) for name, p in odds.items() if name != without and (complete or self.chance(0.7))}
        return {"content": self.choice(self.tokens), **flags}

    def setting_token(self):
        return self.choice(self.tokens) if self.chance(0.7) else {"__type": "AddedToken", **self.token()}

    def map_token(self):
        return self.choice(self.tokens) if self.chance() else self.token(without="special")

    def new_id(self, size: int) -> int:
        return size + self.randrange(-3, 12)

    def definition(self) -> dict:
        definition = json.loads(json.dumps(self.choice(list(MODELS.values()))))
        model = definition["model"]
        if self.chance(0.4):
            steps = self.several(self.normalizer, 3)
            # The tokenizers package can panic in a step that follows the replacement of an empty match.
            steps = [step for step in steps[:-1] if step.get("pattern") != {"Regex": "e*"}] + steps[-1:]
            definition["normalizer"] = self.sequence("normalizers", steps)
        self.tokens = surviving_tokens(definition["normalizer"])
        if self.chance(0.4):
            last = [] if model.get("byte_fallback") else [self.byte_level()]
            definition["pre_tokenizer"] = self.sequence("pretokenizers", self.several(self.pre_tokenizer, 2) + last)
        if self.chance(0.2):
            steps = self.several(self.decoder, 3)
            definition["decoder"] = self.sequence("decoders", steps) if self.chance(0.9) else None
        if self.chance():
            definition["post_processor"] = self.post_processor()
        if self.chance(0.15):
            definition["padding"] = {"strategy": {"Fixed": 40}, "direction": "Left", "pad_to_multiple_of": None,
                                     "pad_id": 0, "pad_type_id": 0, "pad_token": self.choice(self.tokens)}
            definition["truncation"] = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
        for name in ("fuse_unk", "ignore_merges"):
            model[name] = self.chance() if self.chance(0.3) else model.get(name, False)
        if self.chance(0.2):
            model["merges"] = [pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"]]
        if self.chance(0.1):  # A gap in the ids, and a byte that cannot be spelt.
            model["vocab"].pop("<0xF0>" if model.get("byte_fallback") else "ÿ", 0)
        size = len(model["vocab"])
        definition["added_tokens"] += self.several(lambda: {"id": self.new_id(size), **self.token(True)}, 4)
        return definition

    def settings(self, definition: dict) -> dict:
        size = len(definition["model"]["vocab"])
        known = {str(token["id"]): {key: value for key, value in token.items() if key != "id"}
                 for token in definition["added_tokens"] if self.chance(0.8)}
        known.update(self.several(lambda: (str(self.new_id(size)), self.token(self.chance(0.8))), 3))
        named = {name: self.setting_token() for name in self.sample(["video_token", "boi_token", "start"], 2)}
        choices = {
            "tokenizer_class": (0.75, self.choice(CLASSES + [None])),
            "added_tokens_decoder": (0.4, dict(sorted(known.items(), key=lambda item: int(item[0])))),
            "additional_special_tokens": (0.3, self.choice([self.several(self.setting_token, 3)] * 5 + [None])),
            "extra_special_tokens": (0.3, self.choice([self.several(self.setting_token, 3), named, {}, [], None])),
            "model_specific_special_tokens": (0.1, {"audio_token": self.choice(self.tokens)}),
            "image_token": (0.15, self.setting_token()),
            "eoi_token": (0.15, self.setting_token()),
            "add_prefix_space": (0.3, self.choice([True, False, False, None])),
            "legacy": (0.4, self.choice([True, False, None])),
            "add_bos_token": (0.3, self.chance()),
            "add_eos_token": (0.3, self.chance()),
            "split_special_tokens": (0.15, self.chance()),
            "clean_up_tokenization_spaces": (0.3, self.chance()),
            "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": (0.02, self.chance()),
            "do_lower_case": (0.1, True),
            "spaces_between_special_tokens": (0.1, True),
            "padding_side": (0.2, self.choice(["left", "right"])),
            "model_max_length": (0.3, self.choice([4, 1000000000000000019884624838656])),
            "chat_template": (0.3, self.choice(["inline é", [{"name": "default", "template": "listed"},
                                                             {"name": "rag", "template": "documents"}]])),
            **{name: (0.25, self.setting_token() if self.chance(0.85) else None) for name in STANDARD}}
        keys = self.sample(list(choices), len(choices))
        return {key: choices[key][1] for key in keys if self.chance(choices[key][0])}

    def special_tokens_map(self) -> dict:
        tokens = {name: self.map_token() for name in self.sample(STANDARD + ["image_token", "box_token"], 3)}
        if self.chance(0.4):
            tokens["additional_special_tokens"] = self.several(lambda: self.choice(self.tokens), 3)
        if self.chance(0.2):
            named = {"end": self.choice(self.tokens)}
            tokens["extra_special_tokens"] = self.choice([self.several(self.map_token, 3), named])
        return tokens

    def files(self) -> dict:
        definition = self.definition()
        size = len(definition["model"]["vocab"])
        config = {"model_type": self.choice(MODEL_TYPES)}
        if self.chance(0.15):
            config["tokenizer_class"] = self.choice(CLASSES)
        added = dict(zip(self.sample(self.tokens, 3), self.sample(range(size - 2, size + 9), 3)))
        choices = {
            "config.json": (0.8, config),
            "tokenizer_config.json": (0.85, self.settings(definition)),
            "special_tokens_map.json": (0.35, self.special_tokens_map()),
            "added_tokens.json": (0.25, added),
            "chat_template.jinja": (0.3, f"file {self.random()}\r\n"),
            "additional_chat_templates/tool_use.jinja": (0.15, f"tools {self.random()}")}
        return {"tokenizer.json": definition, **{name: c for name, (odds, c) in choices.items() if self.chance(odds)}}

    def inputs(self, definition: dict) -> dict:
        size, added = len(definition["model"]["vocab"]), [token["content"] for token in definition["added_tokens"]]
        # Without padding or a repeated token, transformers reads a lone tokenizer.json as the tokenizers package does.
        is_plain = not definition.get("padding") and len(set(added)) == len(added)
        texts = ["".join(self.several(lambda: self.choice(WORDS), 9)) for _ in range(8)] + [" ".join(TOKENS)]
        ids = [self.several(lambda: self.choice([self.randrange(size), self.randrange(4), self.new_id(size)]), 8)
               for _ in range(4)]
        return {"texts": texts, "ids": ids, "id_count": size + 24, "is_plain": is_plain}


def main(root: Path, count: int, seed: int) -> None:
    cases = []
    for number in range(1, count + 1):
        draw = Draw(f"{seed} {number}")
        files = draw.files()
        for name, content in files.items():
            path = root / str(number) / name
            path.parent.mkdir(parents=True, exist_ok=True)
            text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=draw.chance())
            path.write_bytes(text.encode())
        (root / f"{number}.plain").mkdir()
        shutil.copy(root / str(number) / "tokenizer.json", root / f"{number}.plain")
        cases.append(draw.inputs(files["tokenizer.json"]))
    (root / "cases.json").write_text(json.dumps(cases))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
