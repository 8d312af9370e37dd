"""The other side of corpus.lua:  peer_corpus.py TOKENIZER.json RECORDS.jsonl EOS_ID

Only the calls of the tokenizers package are timed, and not the reading, the parsing or any writing.
"""
import json
import sys
import time
import zlib

import numpy
import tokenizers

BATCH = 1000

tokenizer = tokenizers.Tokenizer.from_file(sys.argv[1])
with open(sys.argv[2], encoding="utf-8") as lines:
    texts = [json.loads(line)["text"] for line in lines]
end = [int(sys.argv[3])] if sys.argv[3] else []

seconds, cpu_seconds, checksum = 0.0, 0.0, 0
for first in range(0, len(texts), BATCH):
    started, cpu_started = time.perf_counter(), time.process_time()
    batch = tokenizer.encode_batch_fast(texts[first:first + BATCH])
    seconds += time.perf_counter() - started
    cpu_seconds += time.process_time() - cpu_started
    for encoding in batch:
        checksum = zlib.crc32(numpy.array(encoding.ids + end, dtype="<i8").tobytes(), checksum)

print(json.dumps(dict(seconds=seconds, cpu_seconds=cpu_seconds, crc32=checksum, version=tokenizers.__version__)))
