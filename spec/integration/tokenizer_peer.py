"""What AutoTokenizer gives, for tokenizer_differential_spec.lua:  tokenizer_peer.py FOLDER

For each case in FOLDER/cases.json it reads FOLDER/N and FOLDER/N.saved, and writes what they give to FOLDER/N.json.
"""
import json
import resource
import sys
from pathlib import Path

import transformers
from tokenizers import Tokenizer


def behaviour(encode, decode, id_to_token, case: dict) -> dict:
    encoded = [encode(text, True) for text in case["texts"]]
    return {"tokens": [id_to_token(i) or "" for i in range(case["id_count"])],
            "encoded": encoded,
            "bare": [encode(text, False) for text in case["texts"]],
            "decoded": [decode(ids, False) for ids in encoded + case["ids"]],
            "skipped": [decode(ids, True) for ids in encoded + case["ids"]]}


def through_transformers(folder: Path, case: dict) -> dict:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    results = behaviour(lambda text, adds: tokenizer.encode(text, add_special_tokens=adds),
                        lambda ids, skips: tokenizer.decode(ids, skip_special_tokens=skips),
                        tokenizer.backend_tokenizer.id_to_token, case)
    settings = {"chat_template": tokenizer.chat_template, "special_tokens": tokenizer.special_tokens_map,
                "all_special_tokens": sorted(tokenizer.all_special_tokens), "padding_side": tokenizer.padding_side,
                "truncation_side": tokenizer.truncation_side, "model_max_length": float(tokenizer.model_max_length)}
    return {"results": results, "settings": settings}


def through_tokenizers(folder: Path, case: dict) -> dict:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return {"results": behaviour(lambda text, adds: tokenizer.encode(text, add_special_tokens=adds).ids,
                                 tokenizer.decode, tokenizer.id_to_token, case)}


def attempt(read, folder: Path, case: dict) -> dict:
    try:
        return read(folder, case)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # A panic in Rust is no Exception.
        return {"error": repr(error)}


def main(root: Path) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))  # Some odd files make tokenizers allocate without end.
    transformers.logging.set_verbosity_error()
    for number, case in enumerate(json.loads((root / "cases.json").read_text()), 1):
        folder, saved = root / str(number), root / f"{number}.saved"
        answers = {"loaded": attempt(through_transformers, folder, case)}
        if case["is_plain"]:
            answers["plain"] = attempt(through_tokenizers, folder, case)
        if saved.exists():
            answers["saved"] = attempt(through_transformers, saved, case)
        (root / f"{number}.json").write_text(json.dumps(answers))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
