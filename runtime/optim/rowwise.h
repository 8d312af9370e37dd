// Row-wise Adagrad, which keeps one sum for each row of a matrix:
//   second[r] += the mean of g[r]^2;  w[r] -= lr * g[r] / (sqrt(second[r]) + eps)
#pragma once
#include "embedding/update.h"

// The sum of the squares in each row of the gradient.
moe_tensor *moe_rowwise_squares(moe_update_target target);

// Adds what other ranks have to the squares of the matrices that are split by columns, in one collective for all.
// `squares` is NULL for a target that is not row-wise.
void moe_join_rowwise_squares(const moe_update_target *targets, moe_tensor **squares, int64_t count);

// The sums after the step, whose scale this is.
moe_tensor *moe_rowwise_sums(moe_update_target target, moe_tensor *squares, moe_tensor *scale);

// The gradient divided by their roots: SGD does the rest.
moe_tensor *moe_rowwise_gradient(moe_update_target target, moe_tensor *sums, float eps);

// Allocates nothing.
void moe_store_rowwise_sums(moe_update_target target, moe_tensor *sums);
