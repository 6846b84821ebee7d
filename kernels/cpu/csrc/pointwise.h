// The operations that treat each token alone. Each call does the token in row `row`.
#pragma once

#include "core.h"
#include "token.h"

void embed_token(const Embed *op, int row, const Token *token);
void norm_token(const Norm *op, int row);
void scale_token(const Scale *op, int row);
void gate_token(const Gate *op, int row);
void add_token(const Add *op, int row);
void mean_squares_token(const MeanSquares *op, int row);
void norm_qk_token(const NormQk *op, int row);

// logits = cap * tanh(logits / cap)
void cap_logits(float *logits, int count, float cap);
