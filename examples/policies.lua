-- Options for each preset that suit the examples' eight experts. The balance losses are about equally strong: `topk`
-- and the `colossal` presets count all k choices, so their coefficients are divided by k.
return {
  colossal_vit_top2 = { capacity_factor = 1.25, aux_loss_coef = 0.01 },
  topk = { top_k = 2, aux_loss_coef = 0.005 },
  top1 = { capacity_factor = 1.25, eval_capacity_factor = 2, use_rts = true, aux_loss_coef = 0.01 },
  top2 = { capacity_factor = 1.25, eval_capacity_factor = 2, aux_loss_coef = 0.01 },
  colossal_top1 = { aux_loss_coef = 0.01, z_loss_coef = 0.001 },
  colossal_top2 = { aux_loss_coef = 0.005, z_loss_coef = 0.001 },
  colossal_topk = { top_k = 3, aux_loss_coef = 0.003, z_loss_coef = 0.001 },
  naive = { top_k = 2, aux_loss_coef = 0 },
  gshard = { aux_loss_coef = 0.01 },
  switch = { aux_loss_coef = 0.01 },
  grouped_topk = { top_k = 2, scoring_func = "softmax", bias_update_rate = 0.001 },
  deepseek_v3 = { top_k = 2, n_group = 4, topk_group = 2, routed_scaling_factor = 1, bias_update_rate = 0.001 },
  expert_choice = { capacity_factor = 2 },
  top_p = { top_p = 0.5, max_k = 4, aux_loss_coef = 0.01 },
  hash = { top_k = 2 },
}
