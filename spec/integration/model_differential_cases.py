"""Random settings for model_differential_peer.py: config.json, generation settings and image processors.

A draw notes in `exotic` the keys that luamoe may refuse by name, and in `unknown` those that it must warn of.
"""
import math
import random

DENSE = ["llama", "mistral", "qwen2", "qwen3"]
SPARSE = ["mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "granitemoe"]


class Draw(random.Random):
    def __init__(self, seed: str):
        super().__init__(seed)
        self.exotic: list[str] = []
        self.unknown: list[str] = []

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def some(self, probability: float, **choices: list) -> dict:
        """Each key with this probability, and then with one of its values."""
        return {key: self.choice(values) for key, values in choices.items() if self.chance(probability)}

    def rare(self, probability: float, **choices: list) -> dict:
        """At most one key that luamoe need not support."""
        if not self.chance(probability):
            return {}
        key = self.choice(sorted(choices))
        self.exotic.append(key)
        return {key: self.choice(choices[key])}

    def stray(self, key: str) -> dict:
        if not self.chance(0.1):
            return {}
        self.unknown.append(key)
        return {key: self.choice([1, 2.0, "text", [], {}, {"a": [1.0, None]}, 2 ** 60 + 1, math.inf])}


def rope(draw: Draw) -> dict:
    theta = draw.some(0.7, rope_theta=[100.0, 500, 1e4, 1e6])
    scaling, outside = {}, {}
    if draw.chance(0.3):
        scaling = {draw.choice(["rope_type", "type"]): "llama3", "factor": 8.0, "low_freq_factor": 1.0,
                   "high_freq_factor": 4.0, **draw.some(0.7, original_max_position_embeddings=[16, 32])}
        outside = draw.some(0.2, original_max_position_embeddings=[24])
    elif draw.chance(0.04):
        scaling = {"rope_type": draw.choice(["linear", "dynamic", "yarn"]), "factor": 2.0}
        draw.exotic.append("rope_type")
    if draw.chance(0.5):
        return {**theta, **outside, "rope_scaling": scaling or draw.choice([None, {}, {"type": "default"}])}
    return {"rope_parameters": {**(scaling or {"rope_type": "default"}), **theta}, **outside,
            **draw.some(0.2, rope_theta=[50.0], rope_scaling=[None, {}])}


def experts(draw: Draw, family: str, layers: int) -> dict:
    names = {"qwen2_moe": ["num_experts"], "granitemoe": ["num_local_experts"]}
    config = {draw.choice(names.get(family, ["num_experts", "num_local_experts"])): draw.choice([3, 4, 8]),
              "num_experts_per_tok": draw.choice([1, 2, 3]),
              **draw.some(0.4, router_aux_loss_coef=[0.0, 0.02, 0.1 / 3], output_router_logits=[False, True])}
    if family in ("qwen2_moe", "qwen3_moe", "olmoe"):
        config |= draw.some(0.7, norm_topk_prob=[False, True])
    if family.startswith("qwen"):
        config["moe_intermediate_size"] = draw.choice([4, 12])
        config |= draw.some(0.3, decoder_sparse_step=[1, 2], mlp_only_layers=[None, [], [0], [layers - 1, 7]])
    return config


def family_settings(draw: Draw, family: str, layers: int) -> dict:
    config = experts(draw, family, layers) if family in SPARSE else {}
    if family in ("llama", "qwen3", "qwen3_moe", "olmoe", "granitemoe"):
        config |= draw.some(0.5, attention_bias=[False, True])
    if family in ("mistral", "mixtral"):
        config |= draw.some(0.7, sliding_window=[None, 3, 5, 64])
    elif family.startswith("qwen"):
        config |= draw.some(0.4, sliding_window=[None, 3], use_sliding_window=[False], max_window_layers=[0, 1])
        config |= draw.rare(0.04, use_sliding_window=[True])
    else:
        config |= draw.rare(0.04, sliding_window=[3])
    return config | {
        "llama": lambda: draw.some(0.4, mlp_bias=[False, True], pretraining_tp=[1, 2]),
        "mixtral": lambda: draw.some(0.2, router_jitter_noise=[0.0, 0.05]),
        "qwen2": lambda: draw.some(0.3, layer_types=[["full_attention"] * layers]),
        "qwen2_moe": lambda: {"shared_expert_intermediate_size": 8, **draw.some(0.4, qkv_bias=[False, True])},
        "olmoe": lambda: draw.some(0.6, clip_qkv=[None, 0.5, 8.0, math.inf, {"__float__": "Infinity"}]),
        "granitemoe": lambda: draw.some(0.6, embedding_multiplier=[2, 1.5], attention_multiplier=[0.25, 1],
                                        residual_multiplier=[0.22], logits_scaling=[2, 0.5]),
    }.get(family, dict)()


def decoder_config(draw: Draw) -> dict:
    family, heads, layers = draw.choice(DENSE + SPARSE), draw.choice([2, 4, 8]), draw.choice([1, 2, 3])
    vocabulary = draw.choice([12, 24, 70])
    config = {"model_type": family, "vocab_size": vocabulary, "hidden_size": heads * draw.choice([4, 8]),
              "intermediate_size": draw.choice([8, 20]), "num_hidden_layers": layers, "num_attention_heads": heads}
    if heads < 8 or family in ("qwen2", "qwen3", "qwen2_moe") or draw.chance(0.5):
        config["num_key_value_heads"] = draw.choice([1, 2, heads])
    if family != "olmoe":
        config |= draw.some(0.9 if family == "qwen3" else 0.3, head_dim=[4, 6])
    config |= draw.some(0.4, rms_norm_eps=[1e-5, 0.01], tie_word_embeddings=[False, True], hidden_act=["silu", "swish"],
                        max_position_embeddings=[64, 128], attention_dropout=[0, 0.0, 0.1], use_cache=[True, False],
                        pad_token_id=[None, 0, 2, -1], bos_token_id=[None, 1], eos_token_id=[None, 3, [3, 4]],
                        initializer_range=[0.02, 1.0], _name_or_path=["somewhere/else"])
    config |= rope(draw) | family_settings(draw, family, layers) | draw.stray("my_setting")
    return config | draw.rare(0.06, hidden_act=["gelu"], partial_rotary_factor=[0.5], is_causal=[False],
                              attention_chunk_size=[3], layer_types=[["sliding_attention"] * layers])


def generation_settings(draw: Draw, in_config: bool) -> dict:
    settings = draw.some(0.2, max_length=[9, 14], min_length=[0, 9], repetition_penalty=[1.0, 1.5, 0.7],
                         no_repeat_ngram_size=[0, 1, 2, 3], bad_words_ids=[[[5], [3]], [[6, 7], [1, 2], [8, 8, 9]]],
                         suppress_tokens=[[], [0, 5, 6, 7], [1, 500]], begin_suppress_tokens=[[2, 3, 4, 8, 9]],
                         max_new_tokens=[3, 7], min_new_tokens=[0, 4], num_beams=[1], length_penalty=[2.0],
                         renormalize_logits=[True], typical_p=[1.0])
    settings |= draw.some(0.35, do_sample=[True, True, False], temperature=[0.6, 1.0, 3.0], top_k=[0, 3, 8, None],
                          top_p=[0.5, 0.9, 1.0], min_p=[0.05, 0.3])
    if not in_config:
        settings |= draw.some(0.6, eos_token_id=[None, 4, [3, 5, 6, 7]], pad_token_id=[None, 0, 4], bos_token_id=[1])
        settings |= draw.some(0.2, _from_model_config=[True], transformers_version=["4.40.0"]) | draw.stray("my_flag")
    return settings | draw.rare(0.12, num_beams=[2], top_k=[-1], typical_p=[0.5], epsilon_cutoff=[0.05], top_h=[0.4],
                                eta_cutoff=[0.05], forced_eos_token_id=[3], sequence_bias=[[[[5], 9.0]]],
                                exponential_decay_length_penalty=[[1, 2.0]], encoder_repetition_penalty=[2.0],
                                guidance_scale=[2.0], encoder_no_repeat_ngram_size=[1])


def vit_config(draw: Draw) -> dict:
    config = {"model_type": "vit", "hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": draw.choice([1, 2]),
              "num_attention_heads": draw.choice([1, 3]), "image_size": draw.choice([8, 9, [8, 12]]),
              "patch_size": draw.choice([4, [2, 4]])}
    config |= draw.choice([{}, {"num_labels": 3}, {"id2label": {"0": "cat", "1": "dog", "2": "émeu"}}])
    config |= draw.some(0.4, hidden_act=["gelu", "relu", "silu", "swish"], qkv_bias=[False, True], pooler_act=["tanh"],
                        layer_norm_eps=[1e-6, 0.01], hidden_dropout_prob=[0, 0.1], encoder_stride=[16],
                        problem_type=["multi_label_classification"])
    return config | draw.stray("my_setting") | draw.rare(0.08, hidden_act=["gelu_new", "quick_gelu"], head_dim=[2])


def image_settings(draw: Draw) -> dict:
    name = draw.choice(["ViT", "ViT", "DeiT", "Beit", "Bit", "CLIP"])
    settings = draw.choice([{"image_processor_type": name + "ImageProcessor"},
                            {"image_processor_type": name + "ImageProcessorFast"},
                            {"feature_extractor_type": name + "FeatureExtractor"}])
    a, b = draw.randint(5, 30), draw.randint(5, 30)
    settings["size"] = draw.choice([a, [a, b], {"height": a, "width": b}, {"shortest_edge": a},
                                    {"shortest_edge": a, "longest_edge": a + b // 3},
                                    {"max_height": a, "max_width": b}])
    settings |= draw.some(0.8, resample=range(6), crop_size=[8, {"height": 9, "width": 12}, [16, 7]])
    settings |= draw.some(0.25, do_resize=[True, False, None], do_center_crop=[True, False, None],
                          do_rescale=[True, False], rescale_factor=[1 / 255, 0.01, 1], do_normalize=[True, False, None],
                          image_mean=[0.4, [0.1, 0.5, 0.9]], image_std=[0.25, [0.5, 1, 0.3]], do_convert_rgb=[True],
                          default_to_square=[True, False], do_pad=[True], pad_size=[{"height": 230, "width": 240}])
    return settings | draw.stray("my_option") | draw.rare(0.04, image_processor_type=["ConvNextImageProcessor"])
