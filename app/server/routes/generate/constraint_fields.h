/* The fields that limit what an answer may say, under OpenAI's, vLLM's and SGLang's names. */
#ifndef BERTH_SERVER_ROUTES_GENERATE_CONSTRAINT_FIELDS_H
#define BERTH_SERVER_ROUTES_GENERATE_CONSTRAINT_FIELDS_H

#include "app/server/routes/generate/field.h"

/* They stand among the sampling fields. */
extern const field constraint_fields[];

#endif
