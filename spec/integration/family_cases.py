"""A random tiny config.json for each family of MoE models, in the spellings of its published checkpoints."""
from model_differential_cases import Draw


def rope(draw: Draw) -> dict:
    yarn = {"factor": draw.choice([4.0, 40.0]), "original_max_position_embeddings": draw.choice([16, 4096]),
            **draw.some(0.4, beta_fast=[4.0, 1.0], beta_slow=[1.0, 0.5], mscale=[0.707, 1.0], truncate=[False, True],
                        mscale_all_dim=[0.707, 1.0], attention_factor=[1.2])}
    llama3 = {"factor": 16.0, "low_freq_factor": 1.0, "high_freq_factor": draw.choice([1.0, 4.0]),
              "original_max_position_embeddings": 16}
    kind, scaling = draw.choice([(None, {}), ("yarn", yarn), ("yarn", yarn), ("linear", {"factor": 2.0}),
                                 ("llama3", llama3)])
    return {"rope_scaling": kind and {draw.choice(["type", "rope_type"]): kind, **scaling},
            **draw.some(0.7, rope_theta=[100.0, 5e4])}


def layer_types(draw: Draw, layers: int, other: str) -> list[str]:
    return draw.sample([other, "full_attention"], 2) + draw.choices([other, "full_attention"], k=layers - 2)


def mlp_layer_types(draw: Draw, layers: int) -> dict:
    return draw.some(0.5, mlp_layer_types=[draw.choices(["dense", "sparse"], k=layers - 1) + ["sparse"]])


def grouped_router(draw: Draw, experts: str = "n_routed_experts", shared: str = "n_shared_experts") -> dict:
    groups, chosen, count = draw.choice([(1, 1, 4), (2, 1, 6), (4, 2, 8)])
    return {experts: count, "n_group": groups, "topk_group": chosen, shared: draw.choice([1, 1, 2, 0]),
            "moe_intermediate_size": draw.choice([4, 6]), "first_k_dense_replace": draw.choice([0, 1]),
            **draw.some(0.6, norm_topk_prob=[False, True], routed_scaling_factor=[1.0, 2.5])}


def latent(draw: Draw, c: dict) -> dict:
    return {"num_key_value_heads": c["num_attention_heads"], "head_dim": ..., "kv_lora_rank": draw.choice([6, 8]),
            "q_lora_rank": draw.choice([None, 10]), "qk_nope_head_dim": draw.choice([4, 6]),
            "qk_rope_head_dim": draw.choice([4, 8]), "v_head_dim": draw.choice([3, 8]), **bias(draw),
            **grouped_router(draw)}


def bias(draw: Draw) -> dict:
    return draw.some(0.6, attention_bias=[False, True, True])


def delta_net(draw: Draw, c: dict) -> dict:
    layers = c["num_hidden_layers"]
    types = draw.choice([{"full_attention_interval": 2},
                         {"layer_types": layer_types(draw, layers, "linear_attention")}])
    return {**types, "head_dim": 8, "linear_num_key_heads": draw.choice([1, 2]),
            "linear_num_value_heads": draw.choice([2, 4]), "linear_key_head_dim": draw.choice([4, 5]),
            "linear_value_head_dim": draw.choice([3, 4]), "num_experts": 4, "moe_intermediate_size": 6,
            "shared_expert_intermediate_size": 8, **bias(draw),
            **draw.some(0.5, linear_conv_kernel_dim=[2, 3], partial_rotary_factor=[0.5, 1.0])}


def gemma4(draw: Draw, c: dict) -> dict:
    types = ["sliding_attention", "full_attention"] * 2
    shares = draw.chance(0.3)
    return {"num_hidden_layers": 4 if shares else 2, "layer_types": types if shares else types[:2],
            "num_kv_shared_layers": draw.choice([1, 2]) if shares else 0, "sliding_window": 3, "head_dim": 4,
            "global_head_dim": draw.choice([8, 16, 264]), "enable_moe_block": True, "num_experts": 4,
            "top_k_experts": c["num_experts_per_tok"], "num_experts_per_tok": ..., "moe_intermediate_size": 6,
            "hidden_size_per_layer_input": draw.choice([0, 0, 4]), "vocab_size_per_layer_input": c["vocab_size"],
            "rope_scaling": ..., "rope_theta": ..., "pad_token_id": 0, **bias(draw),
            **draw.some(0.7, attention_k_eq_v=[True], num_global_key_value_heads=[1], final_logit_softcapping=[3.0],
                        use_double_wide_mlp=[False, True], use_bidirectional_attention=["vision"])}


def llama4(draw: Draw, c: dict) -> dict:
    return {"head_dim": 8, "intermediate_size_mlp": 12, "num_local_experts": 4, "no_rope_layer_interval": 2,
            "num_experts_per_tok": draw.choice([1, 1, 2]), "attention_chunk_size": draw.choice([3, 4, None]),
            "floor_scale": draw.choice([2, 5]), "attn_scale": 0.5, **bias(draw),
            **draw.some(0.3, interleave_moe_layer_step=[2], moe_layers=[[0]], no_rope_layers=[[]],
                        use_qk_norm=[False], attn_temperature_tuning=[False])}


def hunyuan(draw: Draw, c: dict) -> dict:
    top_k, alpha = c["num_experts_per_tok"], {"type": "dynamic", "alpha": 1000.0, "factor": 1.0, "beta_fast": 32}
    return {"head_dim": 8, "num_experts": 4, "num_experts_per_tok": ..., **bias(draw),
            "moe_topk": draw.choice([top_k, [top_k] * c["num_hidden_layers"]]), **draw.some(0.7, rope_scaling=[alpha])}


def mellum(draw: Draw, c: dict) -> dict:
    yarn = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 16}
    by_type = {"full_attention": yarn, "sliding_attention": {"rope_type": "default", "rope_theta": 50.0}}
    return {"head_dim": 8, "num_experts": 4, "moe_intermediate_size": 6, "sliding_window": 3, "rope_scaling": ...,
            "rope_theta": ..., "layer_types": layer_types(draw, c["num_hidden_layers"], "sliding_attention"),
            **mlp_layer_types(draw, c["num_hidden_layers"]), **bias(draw),
            **draw.some(0.7, rope_parameters=[by_type], norm_topk_prob=[False])}


# What each family adds to the common settings. An ellipsis takes one of those away.
FAMILIES = {
    "gpt_oss": lambda draw, c: {
        "head_dim": 8, "num_local_experts": 4, "sliding_window": draw.choice([2, 4]), **bias(draw),
        **draw.some(0.6, swiglu_limit=[0.5, 1.0], swiglu_alpha=[1.0],
                    layer_types=[layer_types(draw, c["num_hidden_layers"], "sliding_attention")])},
    "deepseek_v2": lambda draw, c: {
        **latent(draw, c), "norm_topk_prob": False,
        **draw.some(0.7, topk_method=["greedy", "group_limited_greedy", "group_limited_greedy"], mlp_bias=[True])},
    "deepseek_v3": lambda draw, c: {**latent(draw, c), **draw.some(0.3, rope_interleave=[False])},
    "glm4_moe": lambda draw, c: {
        "head_dim": 8, **grouped_router(draw), **bias(draw),
        **draw.some(0.6, use_qk_norm=[True], partial_rotary_factor=[0.25, 0.5, 1.0])},
    "glm4_moe_lite": lambda draw, c: {
        **latent(draw, c), "first_k_dense_replace": ..., **mlp_layer_types(draw, c["num_hidden_layers"])},
    "dots1": lambda draw, c: {
        **grouped_router(draw), **bias(draw), **draw.some(0.7, sliding_window=[None, 3], max_window_layers=[0, 1])},
    "qwen3_next": lambda draw, c: {
        **delta_net(draw, c), **draw.some(0.3, norm_topk_prob=[False], mlp_only_layers=[[0]], decoder_sparse_step=[2])},
    "qwen3_5_moe_text": lambda draw, c: {**delta_net(draw, c), "intermediate_size": ...},
    "gemma4_text": gemma4,
    "llama4_text": llama4,
    "granitemoeshared": lambda draw, c: {
        "num_local_experts": 4, "shared_intermediate_size": draw.choice([6, 6, 0]), **bias(draw),
        **draw.some(0.7, embedding_multiplier=[1.5], attention_multiplier=[0.25], residual_multiplier=[0.22],
                    logits_scaling=[2.0])},
    "ernie4_5_moe": lambda draw, c: {
        "moe_num_experts": 4, "moe_k": c["num_experts_per_tok"], "num_experts_per_tok": ..., "moe_intermediate_size": 6,
        **draw.some(0.5, use_bias=[True], moe_num_shared_experts=[0, 1], moe_layer_start_index=[0],
                    moe_layer_end_index=[1], moe_layer_interval=[2])},
    "minimax_m2": lambda draw, c: {"head_dim": 8, "num_local_experts": 4, **draw.some(0.7, rotary_dim=[4])},
    "lfm2_moe": lambda draw, c: {
        "layer_types": layer_types(draw, c["num_hidden_layers"], "conv"), "num_experts": 4, "moe_intermediate_size": 6,
        "num_dense_layers": draw.choice([0, 1]), "rms_norm_eps": ...,
        **draw.some(0.4, conv_bias=[True], conv_L_cache=[2, 4], use_expert_bias=[False], norm_topk_prob=[False],
                    routed_scaling_factor=[2.0], norm_eps=[0.01])},
    "hunyuan_v1_moe": hunyuan,
    "solar_open": lambda draw, c: {
        "head_dim": 8, **grouped_router(draw), **bias(draw), "first_k_dense_replace": ..., "intermediate_size": ...},
    "minicpm5_moe": lambda draw, c: {
        "head_dim": 8, **grouped_router(draw), **bias(draw), **mlp_layer_types(draw, c["num_hidden_layers"])},
    "exaone_moe": lambda draw, c: {
        **grouped_router(draw, "num_experts", "num_shared_experts"), "sliding_window": 3, "sliding_window_pattern": 2,
        **mlp_layer_types(draw, c["num_hidden_layers"])},
    "hy_v3": lambda draw, c: {
        "head_dim": 8, "num_experts": 4, "moe_intermediate_size": 6, **bias(draw),
        **mlp_layer_types(draw, c["num_hidden_layers"]),
        **draw.some(0.5, mlp_bias=[True], num_shared_experts=[2], router_scaling_factor=[1.0])},
    "mellum": mellum,
    "flex_olmo": lambda draw, c: {"num_experts": 4, **bias(draw), **draw.some(0.5, norm_topk_prob=[True])},
}

# The multimodal models that hold some of these, each with a tiny vision tower.
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
WRAPPERS = {
    "qwen3_5_moe_text": ("qwen3_5_moe", {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1,
                                         "patch_size": 2, "out_hidden_size": 16, "num_position_embeddings": 4}),
    "gemma4_text": ("gemma4", {**TOWER, "num_key_value_heads": 1, "head_dim": 8, "patch_size": 2,
                               "position_embedding_size": 4}),
    "llama4_text": ("llama4", {**TOWER, "image_size": 4, "patch_size": 2, "vision_output_dim": 8,
                               "projector_input_dim": 8, "projector_output_dim": 8}),
}


def config_of(family: str, draw: Draw) -> dict:
    heads = draw.choice([2, 4])
    config = {"model_type": family, "vocab_size": 40, "hidden_size": 16, "intermediate_size": draw.choice([8, 10]),
              "num_hidden_layers": draw.choice([2, 2, 3]), "num_attention_heads": heads,
              "num_key_value_heads": draw.choice([1, 2]), "num_experts_per_tok": draw.choice([2, 3]),
              "pad_token_id": None, "bos_token_id": None, "eos_token_id": None, **rope(draw),
              **draw.some(0.5, rms_norm_eps=[0.01], tie_word_embeddings=[False, True])}
    config |= FAMILIES[family](draw, config)
    if config.get("n_shared_experts") == 0:  # luamoe refuses a bias on them.
        config.pop("mlp_bias", None)
    config = {key: value for key, value in config.items() if value is not ...}
    if family not in WRAPPERS or draw.chance(0.5):
        return config
    tied = config.setdefault("tie_word_embeddings", family == "gemma4_text")
    return {"model_type": WRAPPERS[family][0], "text_config": config, "vision_config": WRAPPERS[family][1],
            "tie_word_embeddings": tied}
