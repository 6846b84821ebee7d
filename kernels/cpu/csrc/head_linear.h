// A matmul for each head of a row, with a matrix of its own.
#pragma once

#include "matmul.h"

// The working memory that `head_linear_run` needs for a slice.
size_t head_linear_bytes(const HeadLinear *op);

void head_linear_run(const Multiplier *multiplier, const HeadLinear *op, int count, float *room);
