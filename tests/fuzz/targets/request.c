/* A route and a body, posted to a server in this process. It never blames itself, and what it says
 * is JSON, whole or in events. */
#include <arpa/inet.h>
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "app/server/server.h"
#include "base/buffer.h"
#include "base/json.h"
#include "base/sizes.h"
#include "fuzz.h"

/* No other route: those would read any path, or hold the next input by a pause. */
static const char *const routes[] = {"/v1/completions",
                                     "/v1/chat/completions",
                                     "/inference/v1/generate",
                                     "/generate",
                                     "/tokenize",
                                     "/detokenize",
                                     "/berth/experts",
                                     "/berth/rebalance",
                                     "/abort_request",
                                     "/get_weights_by_name",
                                     "/update_weight_version",
                                     "/v1/responses",
                                     "/v1/messages",
                                     "/v1/messages/count_tokens"};

static service served = {.model = "m",
                         .name = "m",
                         .trusts_templates = true,
                         .limits = {.body_bytes = MIB,
                                    .memory_bytes = GIB,
                                    .prompts = 4,
                                    .logprobs = 8,
                                    .queued = 64,
                                    .connections = 16,
                                    .idle_seconds = 300}};
static const server_options options = {.host = "127.0.0.1", .quiet = true};
static listener port;

static void *serve(void *unused) {
    REQUIRE(server_run(&served, &options, &port, NULL) == BERTH_OK);
    return unused;
}

static struct sockaddr_in start_server(void) {
    put_small_config();
    put_file("tokenizer.json",
             piece_of("{\"added_tokens\": [{\"id\": 0, \"content\": \"<s>\", \"special\": true}],"
                      " \"model\": {\"merges\": [], \"vocab\": {\"<s>\": 0, \"a\": 1, \"b\": 2,"
                      " \"Ġ\": 3, \"â\": 4, \"Ĥ\": 5, \"¬\": 6, \"\\\"\": 7, \"Ā\": 8}},"
                      " \"decoder\": {\"type\": \"ByteLevel\"}}"));
    put_file("chat_template.jinja",
             piece_of("{{ '<tool_call></think>' if false }}a{{ 'b' if tools }}"
                      "{% for m in messages %}{{ m.content }}{% endfor %}"));
    berth_options engine = small_options();
    engine.max_model_len = 24;
    engine.redundant_experts = 2;
    berth_chat *chat = NULL;
    REQUIRE(berth_open(&engine, &served.engine, NULL) == BERTH_OK);
    REQUIRE(berth_chat_open(engine.model, &chat, NULL) == BERTH_OK);
    served.info.size = sizeof served.info;
    berth_get_info(served.engine, &served.info);
    served.tokenizer = berth_get_tokenizer(served.engine);
    served.chat = chat;
    served.folder = engine.model;

    struct sockaddr_in address;
    pthread_t thread;
    REQUIRE(listener_open(&port, &options, NULL) == BERTH_OK && listen(port.socket, 1) == 0);
    REQUIRE(getsockname(port.socket, &address, &(socklen_t){sizeof address}) == 0);
    REQUIRE(pthread_create(&thread, NULL, serve, NULL) == 0);
    return address;
}

/* HTTP/1.0, so that a stream comes without chunks. */
static buffer post(const char *path, piece body) {
    static struct sockaddr_in address;
    if (!address.sin_port)
        address = start_server();
    buffer text = {0};
    buffer_format(&text, "POST %s HTTP/1.0\r\nContent-Length: %zu\r\n\r\n", path, body.length);
    buffer_append(&text, body.data, body.length);
    int client = socket(AF_INET, SOCK_STREAM, 0);
    REQUIRE(connect(client, &address, sizeof address) == 0 || errno == EINTR);
    REQUIRE(write(client, text.data, text.length) == (ssize_t)text.length);
    buffer_truncate(&text, 0);
    char bytes[4 * KIB];
    for (ssize_t count; (count = TEMP_FAILURE_RETRY(read(client, bytes, sizeof bytes))) > 0;)
        buffer_append(&text, bytes, (size_t)count);
    close(client);
    return text;
}

static void check_json(const char *text) {
    json_tokener *reader = json_tokener_new();
    json_tokener_set_flags(reader, JSON_TOKENER_STRICT);
    json_object_put(json_tokener_parse_ex(reader, text, -1));
    REQUIRE(json_tokener_get_error(reader) == json_tokener_success);
    json_tokener_free(reader);
}

static bool check_reply(buffer reply) {
    REQUIRE(reply.length > 0 && strlen(reply.data) == reply.length);
    REQUIRE(is_utf8(reply.data, reply.length));
    long code = strtol(reply.data + strlen("HTTP/1.1 "), NULL, 10);
    REQUIRE(code == 200 || code == 400 || code == 404 || code == 413);
    char *body = strstr(reply.data, "\r\n\r\n") + strlen("\r\n\r\n");
    for (char *line; (line = strtok_r(body, "\n", &body));)
        if (strcmp(line, "data: [DONE]") != 0 && strncmp(line, "event: ", 7) != 0)
            check_json(strncmp(line, "data: ", 6) == 0 ? line + 6 : line);
    return code == 200;
}

bool try_input(piece input) {
    piece path = next_part(&input);
    for (size_t i = 0; i < COUNT_OF(routes); i++) {
        if (path.length != strlen(routes[i]) || memcmp(path.data, routes[i], path.length) != 0)
            continue;
        buffer reply = post(routes[i], input);
        bool answered = check_reply(reply);
        buffer_free(&reply);
        return answered;
    }
    return false;
}
