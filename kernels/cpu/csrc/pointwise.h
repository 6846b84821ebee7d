// The operations that treat each token alone. Each call does the token in row `row`.
#pragma once

#include "attention.h"

void embed_token(const Embed *op, int row, const Token *token);
void norm_token(const Norm *op, int row);
void add_token(const Add *op, int row);
void write_token_kv(const WriteKv *op, int row, const Token *token, const KvPool *pool);
