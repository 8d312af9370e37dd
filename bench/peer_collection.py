"""TorchRec's side of collection.lua:  peer_collection.py REQUEST

The tables are whole in memory, with no cache. FBGEMM pools them in one call, and updates the rows in its backward pass.
"""
import json
import statistics
import sys
import time

import torch
import torchrec
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

request = json.loads(sys.argv[1])
rows, examples, bag_size = request["rows"], request["examples"], request["bag_size"]
keys = [f"C{i + 1}" for i in range(len(rows))]
tables = [torchrec.EmbeddingBagConfig(name=key, num_embeddings=count, embedding_dim=request["width"],
                                      feature_names=[key]) for key, count in zip(keys, rows)]
rule = {"SGD": torch.optim.SGD, "RowWiseAdagrad": torchrec.optim.RowWiseAdagrad}[request["rule"]]
collection = FusedEmbeddingBagCollection(tables, rule, {"lr": 0.01})
gradient = torch.randn(examples, len(rows) * request["width"])
lengths = torch.full([len(rows) * examples], bag_size)

times = []
for _ in range(request["warm_steps"] + request["steps"]):
    exponents = torch.rand(len(rows), examples * bag_size, dtype=torch.float64)
    ids = (torch.tensor(rows)[:, None] ** exponents).long().flatten() - 1
    start = time.perf_counter()
    collection(torchrec.KeyedJaggedTensor(keys, ids, lengths=lengths)).values().backward(gradient)
    times.append(time.perf_counter() - start)

print(json.dumps({"ms": 1e3 * statistics.median(times[request["warm_steps"]:]), "version": torchrec.__version__}))
