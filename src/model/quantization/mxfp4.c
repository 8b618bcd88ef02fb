/* quant_method "mxfp4": stacked experts, as gpt-oss publishes them. */
#include "model/quantization/reading.h"

void read_mxfp4(quant_reader *self, json_object *settings) {
    modules_mark(&self->modules, PATTERN_PIECE, "experts",
                 add_scheme(self, fp4_scheme(FORMAT_MXFP4)));
    mark_exceptions(self, settings, "modules_to_not_convert");
}
