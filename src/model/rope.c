#include "model/rope.h"

#include <math.h>
#include <string.h>

#include "base/sizes.h"

typedef struct scaling {
    json_reader *reader;
    json_object *parameters;
    size_t pairs;
    double theta;
    double trained; /* the positions that the model saw before it was scaled */
    size_t *positions;
} scaling;

static double parameter(const scaling *from, const char *key, double fallback) {
    if (isnan(fallback))
        reader_require(from->reader, from->parameters, key);
    return reader_number(from->reader, from->parameters, key, isnan(fallback) ? 1 : fallback, 1e-9,
                         1e9);
}

static double clamp_to_unit(double value) {
    return fmin(fmax(value, 0), 1);
}

/* Keeps `share` of a frequency as it is, and slows the rest by `factor`. */
static void blend(float *frequency, double share, double factor) {
    *frequency = (float)(*frequency * (share + (1 - share) / factor));
}

static void lengthen(const scaling *from, double positions) {
    *from->positions = size_max(*from->positions, (size_t)fmin(positions, 1e15));
}

static void scale_linear(const scaling *from, rope_config *result) {
    double factor = parameter(from, "factor", NAN);
    for (size_t i = 0; i < from->pairs; i++)
        blend(&result->frequencies[i], 0, factor);
    lengthen(from, from->trained * factor);
}

static void scale_llama3(const scaling *from, rope_config *result) {
    double factor = parameter(from, "factor", NAN);
    double low = parameter(from, "low_freq_factor", NAN);
    double high = parameter(from, "high_freq_factor", NAN);
    if (high < low)
        reader_fail(from->reader, BERTH_INVALID, "high_freq_factor is below low_freq_factor");
    for (size_t i = 0; i < from->pairs; i++) {
        double turns = from->trained * result->frequencies[i] / (2 * M_PI);
        blend(&result->frequencies[i], clamp_to_unit((turns - low) / (high - low)), factor);
    }
}

/* The pair that makes so many turns over the trained length. */
static double pair_with_turns(const scaling *from, double turns) {
    return (double)from->pairs * log(from->trained / (2 * M_PI * turns)) / log(from->theta);
}

static double yarn_magnitude(double factor, double strength) {
    return factor <= 1 ? 1 : 1 + 0.1 * strength * log(factor);
}

static double optional(const scaling *from, const char *key) {
    return reader_number(from->reader, from->parameters, key, 0, 0, 1e9);
}

static void scale_yarn(const scaling *from, rope_config *result) {
    double factor = parameter(from, "factor", (double)*from->positions / from->trained);
    double fast = optional(from, "beta_fast"), slow = optional(from, "beta_slow");
    double low = pair_with_turns(from, fast > 0 ? fast : 32);
    double high = pair_with_turns(from, slow > 0 ? slow : 1);
    if (reader_boolean(from->reader, from->parameters, "truncate", true)) {
        low = floor(low);
        high = ceil(high);
    }
    low = fmax(low, 0);
    high = fmin(high, 2 * (double)from->pairs - 1);
    double ramp = high == low ? 0.001 : high - low;
    for (size_t i = 0; i < from->pairs; i++)
        blend(&result->frequencies[i], 1 - clamp_to_unit(((double)i - low) / ramp), factor);

    double own = optional(from, "mscale"), all = optional(from, "mscale_all_dim");
    double usual = own > 0 && all > 0 ? yarn_magnitude(factor, own) / yarn_magnitude(factor, all)
                                      : yarn_magnitude(factor, 1);
    result->scale = (float)parameter(from, "attention_factor", usual);
    result->score_scale = (float)(yarn_magnitude(factor, all) * yarn_magnitude(factor, all));
    lengthen(from, from->trained * factor);
}

static const struct {
    const char *name;
    void (*apply)(const scaling *from, rope_config *result);
} kinds[] = {{"linear", scale_linear}, {"llama3", scale_llama3}, {"yarn", scale_yarn}};

static void refuse_variants(json_reader *reader, json_object *object, bool takes_mrope) {
    static const char *const keys[] = {"mrope_section", "full_attention", "sliding_attention"};
    for (size_t i = takes_mrope; i < COUNT_OF(keys); i++)
        if (json_member(object, keys[i]))
            reader_fail(reader, BERTH_UNSUPPORTED, "RoPE with %s is not supported", keys[i]);
}

static size_t count_pairs(json_reader *reader, rope_defaults usual, double fraction) {
    size_t width = (size_t)((double)usual.head_size * fraction);
    if (fraction != 1 && usual.rotary_fraction == 0)
        reader_fail(reader, BERTH_UNSUPPORTED,
                    "a partial_rotary_factor below 1 is not supported in this family");
    if (width == 0 || width % 2 != 0)
        reader_fail(reader, BERTH_UNSUPPORTED,
                    "partial_rotary_factor rotates %zu of a head's %zu values, but that must be a "
                    "positive even number",
                    width, usual.head_size);
    return width / 2;
}

static void read_with(json_reader *reader, json_object *config, rope_defaults usual,
                      json_object *usual_scaling, size_t *positions, rope_config *result) {
    /* Later places win. rope_scaling replaces the kind in rope_parameters, but not its theta. */
    json_object *places[] = {config, reader_object(reader, config, "rope_parameters"),
                             reader_object(reader, config, "rope_scaling")};
    scaling from = {reader, usual_scaling, .theta = usual.theta, .positions = positions};
    double fraction = usual.rotary_fraction > 0 ? usual.rotary_fraction : 1;
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        refuse_variants(reader, places[i], usual.takes_mrope);
        fraction = reader_number(reader, places[i], "partial_rotary_factor", fraction, 0, 1);
        from.theta = reader_number(reader, places[i], "rope_theta", from.theta, 1.001, 1e30);
        if (i > 0 && places[i] && json_object_object_length(places[i]) > 0)
            from.parameters = places[i];
    }
    const char *trained_key = "original_max_position_embeddings";
    from.trained = reader_number(reader, config, trained_key,
                                 parameter(&from, trained_key, (double)*positions), 1, 1e9);
    from.pairs = count_pairs(reader, usual, fraction);

    *result = (rope_config){.pairs = from.pairs, .scale = 1, .score_scale = 1};
    /* Rounded as training rounds them: far into a sequence, the last bit moves an angle. */
    for (size_t i = 0; i < from.pairs; i++)
        result->frequencies[i] =
            1.0F / (float)pow(from.theta, (float)(2 * i) / (float)(2 * from.pairs));

    const char *kind = reader_string(reader, from.parameters, "type", "default");
    kind = reader_string(reader, from.parameters, "rope_type", kind);
    if (strcmp(kind, "default") == 0)
        return;
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        if (strcmp(kind, kinds[i].name) == 0) {
            kinds[i].apply(&from, result);
            return;
        }
    }
    reader_fail(reader, BERTH_UNSUPPORTED,
                "rope_type \"%s\" is not supported; these are: default, linear, llama3, yarn",
                kind);
}

void rope_read(json_reader *reader, json_object *config, rope_defaults usual, size_t *positions,
               rope_config *result) {
    json_object *usual_scaling = usual.scaling ? json_tokener_parse(usual.scaling) : NULL;
    if (usual.scaling && !usual_scaling)
        reader_fail(reader, BERTH_NO_MEMORY, "out of memory for RoPE's parameters");
    read_with(reader, config, usual, usual_scaling, positions, result);
    json_object_put(usual_scaling);
}
