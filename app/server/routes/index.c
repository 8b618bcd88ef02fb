/* The list of all routes, and the page at / that shows it under the dashboard. */
#include <string.h>

#include "app/server/http/request.h"
#include "app/server/http/router.h"
#include "app/server/routes/page.h"
#include "app/server/routes/tables.h"

/* It needs no key, so it holds nothing but the tables; its script asks for the rest. */
static berth_status serve_page(http_request *request, berth_error *error) {
    (void)error;
    buffer page = {0};
    const char *mark = strstr(page_text, PAGE_ROUTES_MARK);
    buffer_append(&page, page_text, (size_t)(mark - page_text));
    for (const route_table *table = route_tables; table->rows; table++) {
        if (table->title)
            buffer_format(&page, "<tr><th colspan=\"4\">%s\n", table->title);
        for (const route *row = table->rows; row->path; row++)
            buffer_format(&page, "<tr><td>%s<td><code>%s</code><td>%s<td>%s\n",
                          names_of_methods(row->methods).text, row->path,
                          row->access == ACCESS_ADMIN ? "admin" : "", row->summary);
    }
    buffer_append_text(&page, mark + strlen(PAGE_ROUTES_MARK));
    http_reply_page(request, page_policy, &page);
    return BERTH_OK;
}

static const route page_routes[] = {
    {GET, "/", serve_page, "This page", .access = ACCESS_OPEN, .lane = LANE_INSTANT},
    {0},
};

const route_table route_tables[] = {
    {"Generating", completion_routes},
    {NULL, chat_routes},
    {NULL, responses_routes},
    {NULL, messages_routes},
    {NULL, sglang_generate_routes},
    {NULL, tokenize_routes},
    {"Asking", info_routes},
    {NULL, discovery_routes},
    {NULL, metrics_routes},
    {NULL, history_routes},
    {"vLLM control", vllm_routes},
    {"SGLang control", sglang_routes},
    {"Writing weights", weights_routes},
    {NULL, vllm_sync_routes},
    {NULL, sglang_sync_routes},
    {"Reading weights", tensor_routes},
    {NULL, checker_routes},
    {"Experts", experts_routes},
    {"Recording the load", recorder_routes},
    {"Help", page_routes},
    {0},
};
