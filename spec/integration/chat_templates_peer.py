"""The side of transformers in chat_templates.lua: chat_templates_peer.py TOKENIZER TIME CASES RESULTS"""
import json
import sys
from datetime import datetime
from types import SimpleNamespace

from transformers import AutoTokenizer, logging
from transformers.utils import chat_template_utils


def result_of(tokenizer, case):
    options = {name: json.loads(case[name]) for name in ("tools", "documents") if name in case}
    options.update(case["options"] or {}, chat_template=case["template"])
    messages = json.loads(case["messages"])
    try:
        result = {"text": tokenizer.apply_chat_template(messages, tokenize=False, **options)}
    except Exception as error:  # A template may raise anything.
        return {"error": repr(error)}
    if case["masks"]:
        encoded = tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True, **options)
        result.update(ids=encoded["input_ids"], mask=encoded["assistant_masks"])
    return result


def main(name, time, cases_path, results_path):
    logging.set_verbosity_error()
    chat_template_utils.datetime = SimpleNamespace(now=lambda: datetime.fromtimestamp(int(time)))
    tokenizer = AutoTokenizer.from_pretrained(name)
    with open(cases_path, encoding="utf-8") as cases, open(results_path, "w", encoding="utf-8") as results:
        json.dump([result_of(tokenizer, case) for case in json.load(cases)], results)


if __name__ == "__main__":
    main(*sys.argv[1:])
