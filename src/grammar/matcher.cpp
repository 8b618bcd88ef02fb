/* xgrammar can't be told to stop, and a short grammar can cost it any amount of time, memory or
 * stack. But it allocates all the time. So the linker sends its operator new through this file,
 * which throws once the call in progress has passed its limit. The host program's own allocations
 * don't come here. */
#include <malloc.h>
#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <ctime>
#include <memory>
#include <string_view>

#include "berth.h"

extern "C" {
#include "base/error.h"
#include "grammar/matcher.h"
}

struct matcher_vocabulary {
    xgrammar::TokenizerInfo tokens;
};

struct compiled_grammar {
    xgrammar::CompiledGrammar grammar;
};

struct matcher {
    xgrammar::GrammarMatcher state;
};

namespace {

constexpr ptrdiff_t CHARGE_BYTES = 256 << 10, MOST_STACK_BYTES = 1 << 20;
constexpr unsigned ALLOCATIONS_PER_LOOK = 256; /* at the clock, which takes a system call */

double thread_seconds() {
    timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

/* Not a std::exception, which xgrammar catches in places. */
struct stopped {};

/* A call in progress. */
struct watch {
    const work_limit *limit;
    const char *stack;
    double start;
    ptrdiff_t bytes = 0, charged = 0;
    unsigned allocations = 0;
    berth_error failure = {}; /* the first */

    void refuse(berth_status status, const char *reason) {
        if (failure.status == BERTH_OK)
            error_set(&failure, status, "%s", reason);
    }

    void check_time() {
        if (thread_seconds() - start > limit->seconds && failure.status == BERTH_OK)
            error_set(&failure, BERTH_INVALID, "it is too complex: it takes over %g seconds",
                      limit->seconds);
    }

    void admit(size_t more) {
        ptrdiff_t wanted = bytes + (ptrdiff_t)std::min(more, limit->bytes + 1);
        if (more > limit->bytes || wanted > (ptrdiff_t)limit->bytes)
            refuse(BERTH_INVALID, "it is too complex: it takes too much memory");
        if (stack - (const char *)__builtin_frame_address(0) > MOST_STACK_BYTES)
            refuse(BERTH_INVALID, "it is too complex: it is nested too deeply");
        if (++allocations % ALLOCATIONS_PER_LOOK == 0)
            check_time();
        if (failure.status == BERTH_OK && wanted > charged && limit->meter.charge) {
            ptrdiff_t added = wanted - charged + CHARGE_BYTES;
            berth_error refusal = {};
            if (berth_status status =
                    limit->meter.charge(limit->meter.context, (size_t)added, &refusal))
                refuse(status, refusal.message);
            charged += added;
        }
        if (failure.status != BERTH_OK && std::uncaught_exceptions() == 0)
            throw stopped{};
    }
};

/* operator new has no argument to carry it in. */
thread_local watch *watching;

template <typename Work> berth_status within(work_limit *limit, berth_error *error, Work work) {
    watch call = {limit, (const char *)__builtin_frame_address(0), thread_seconds()};
    watching = &call;
    try {
        work();
        call.check_time();
    } catch (const stopped &) {
    } catch (const std::bad_alloc &) {
        call.refuse(BERTH_NO_MEMORY, "out of memory for a grammar");
    } catch (const std::exception &problem) {
        call.refuse(BERTH_INVALID, problem.what());
    }
    watching = nullptr;
    limit->spent_seconds = thread_seconds() - call.start;
    limit->kept_bytes = (size_t)std::max<ptrdiff_t>(call.bytes, 0);
    if (error && call.failure.status != BERTH_OK)
        *error = call.failure;
    return call.failure.status;
}

/* In a string with minLength or maxLength, xgrammar allows control characters, which JSON doesn't.
 */
void forbid_control_characters(std::string &text) {
    const std::string loose = R"([^\"\\\r\n])", strict = R"([^\"\\\u0000-\u001f])";
    for (size_t at = 0; (at = text.find(loose, at)) != std::string::npos;)
        text.replace(at, loose.size(), strict);
}

/* xgrammar keeps an additional key from spelling a named one, but gives up at an escape: "\u0061"
 * would repeat "a", with a value that nothing checked. So these keys get no escape until they
 * differ from every name. That choice is made in the rules called "..._addl_key...". */
void forbid_escaped_names(std::string &text) {
    const std::string_view all = text, escape = R"( | ("\\" basic_escape)";
    std::string kept;
    for (size_t start = 0, end; start < all.size(); start = end) {
        end = std::min(all.find('\n', start), all.size() - 1) + 1;
        std::string_view rule = all.substr(start, end - start);
        size_t at = rule.find(escape);
        if (at != rule.npos && rule.substr(0, rule.find(' ')).find("_addl_key") != rule.npos) {
            kept += rule.substr(0, at);
            rule.remove_prefix(rule.find(')', at) + 1);
        }
        kept += rule;
    }
    text = std::move(kept);
}

} // namespace

#pragma GCC visibility push(default) /* or a sanitizer's shared library fails to link */
extern "C" {
void *__real__Znwm(size_t bytes);
void __real__ZdlPv(void *memory);

void *__wrap__Znwm(size_t bytes) {
    watch *call = watching;
    if (call)
        call->admit(bytes);
    void *memory = __real__Znwm(bytes);
    if (call)
        call->bytes += (ptrdiff_t)malloc_usable_size(memory);
    return memory;
}

void __wrap__ZdlPv(void *memory) {
    if (watch *call = watching)
        call->bytes -= (ptrdiff_t)malloc_usable_size(memory);
    __real__ZdlPv(memory);
}

void __wrap__ZdlPvm(void *memory, size_t) {
    __wrap__ZdlPv(memory);
}
}
#pragma GCC visibility pop

/* Its log, which would otherwise go to stderr. It warns of what it does not enforce. */
namespace xgrammar {

[[noreturn]] void LogFatalImpl(const std::string &, int, const std::string &message) {
    size_t after_code = message.find(") is false: ");
    throw std::runtime_error(message.c_str() +
                             (after_code == std::string::npos ? 0 : after_code + 12));
}

void LogMessageImpl(const std::string &, int, int, const std::string &message) {
    if (watching && watching->failure.status == BERTH_OK)
        error_set(&watching->failure, BERTH_UNSUPPORTED, "it would not be enforced: %s",
                  message.c_str());
}

} // namespace xgrammar

berth_status matcher_vocabulary_create(const char *bytes, const size_t *ends, size_t count,
                                       matcher_vocabulary **created, berth_error *error) {
    try {
        std::vector<std::string> tokens(count);
        for (size_t i = 0, start = 0; i < count; start = ends[i++])
            tokens[i].assign(bytes + start, ends[i] - start);
        *created = new matcher_vocabulary{xgrammar::TokenizerInfo(
            tokens, xgrammar::VocabType::RAW, (int)count, std::vector<int32_t>{})};
        return BERTH_OK;
    } catch (const std::exception &) {
        return fail_memory(error, "the vocabulary of grammars");
    }
}

void matcher_vocabulary_destroy(matcher_vocabulary *self) {
    delete self;
}

berth_status compiled_grammar_create(const matcher_vocabulary *vocabulary, const char *tag,
                                     bool bounds_strings, bool has_other_keys, work_limit *limit,
                                     compiled_grammar **created, berth_error *error) {
    std::unique_ptr<compiled_grammar> made;
    TRY(within(limit, error, [&] {
        auto parsed = xgrammar::Grammar::FromStructuralTag(tag, vocabulary->tokens);
        if (auto *problem = std::get_if<xgrammar::StructuralTagError>(&parsed))
            std::visit([](const auto &each) { throw std::runtime_error(each.what()); }, *problem);
        auto grammar = std::get<xgrammar::Grammar>(parsed);
        if (bounds_strings || has_other_keys) {
            std::string text = grammar.ToString();
            if (bounds_strings)
                forbid_control_characters(text);
            forbid_escaped_names(text);
            grammar = xgrammar::Grammar::FromEBNF(text);
        }
        /* On this thread, with no cache of its own, and with masks worked out as they are needed.
         */
        xgrammar::GrammarCompiler compiler(vocabulary->tokens, 1, false, -1, true);
        made.reset(new compiled_grammar{compiler.CompileGrammar(grammar)});
    }));
    *created = made.release();
    return BERTH_OK;
}

size_t compiled_grammar_bytes(const compiled_grammar *self) {
    return self->grammar.MemorySizeBytes();
}

void compiled_grammar_destroy(compiled_grammar *self) {
    delete self;
}

berth_status matcher_advance(matcher **self, const compiled_grammar *rules, int32_t token,
                             uint32_t *bits, bool *complete, work_limit *limit,
                             berth_error *error) {
    return within(limit, error, [&] {
        if (!*self)
            *self = new matcher{xgrammar::GrammarMatcher(rules->grammar)};
        xgrammar::GrammarMatcher &state = (*self)->state;
        if (token >= 0 && !state.AcceptToken(token))
            throw std::runtime_error("the grammar refuses a token that its mask allowed");
        int64_t words = xgrammar::GetBitmaskSize(rules->grammar.GetTokenizerInfo().GetVocabSize());
        DLTensor mask = {bits, {kDLCPU, 0}, 1, xgrammar::GetBitmaskDLType(), &words, nullptr, 0};
        state.FillNextTokenBitmask(&mask);
        *complete = state.IsCompleted();
    });
}

void matcher_destroy(matcher *self) {
    delete self;
}
