/* The operations that take one row at a time. They cost little, so their plain form is the only
 * one, and every kernel set shares it. */
#ifndef BERTH_BACKEND_CPU_ROWS_H
#define BERTH_BACKEND_CPU_ROWS_H

#include "backend/op.h"

void embed_row(const embed_op *job, const batch *input, size_t row);
void rope_row(const rope_op *job, const batch *input, size_t row);
void latent_rope_row(const latent_rope_op *job, const batch *input, size_t row);
void discretize_row(const discretize_op *job, size_t row);
void gate_row(const gate_op *job, size_t row);
void permute_row(const permute_op *job, size_t row);
void combine_row(const combine_op *job, size_t row);

#endif
