-- Low-rank adapters on dense layers and stacked experts, in the format of peft. docs/finetuning.md describes them.
return {
  apply = require("moe.lora.apply").apply,
  merge = require "moe.lora.merge",
  save = require "moe.lora.save",
  load = require "moe.lora.load",
  estimate_memory = require "moe.lora.memory",
  trainable = require "moe.lora.trainable",
}
