/* Compiles only if what Berth declares of HIP has the ABI of the HIP headers that it is given.
 * tests/python/gpu/test_rocm.py gives it those of the triton package. */
#define __HIP_PLATFORM_AMD__
#define __HIP_DISABLE_CPP_FUNCTIONS__
#include <hip/hip_runtime_api.h>

#include <stddef.h>
#include <type_traits>

#include "backend/gpu/vendor/shared_api.h"
namespace ours {
#include "backend/gpu/vendor/hip_api.h"
}

/* Two values are passed alike. */
template <class A, class B>
constexpr bool alike = sizeof(A) == sizeof(B) && std::is_pointer_v<A> == std::is_pointer_v<B>;

template <class Result, class... Ours, class TheirResult, class... Theirs>
constexpr bool same_abi(Result (*)(Ours...), TheirResult (*)(Theirs...)) {
    return alike<Result, TheirResult> && (alike<Ours, Theirs> && ...);
}

#define SHARED_CONSTANT(name, value, cuda, hip) static_assert(hip == (value), #hip);
SHARED_CONSTANTS(SHARED_CONSTANT)

#define SHARED_CALL(field, cuda, hip, ...)                                                         \
    static_assert(same_abi((int (*)(__VA_ARGS__)) nullptr, hip), #hip);
SHARED_CALLS(SHARED_CALL)

#define OWN_CONSTANT(name, value) static_assert(::name == (value), #name);
HIP_CONSTANTS(OWN_CONSTANT)

#define OWN_CALL(name) static_assert(same_abi(ours::name, ::name), #name);
HIP_CALLS(OWN_CALL)

#define FIELD(type, field, their_type, their_field)                                                \
    static_assert(sizeof(type) == sizeof(their_type) &&                                            \
                      offsetof(type, field) == offsetof(their_type, their_field) &&                \
                      sizeof(type::field) == sizeof(their_type::their_field),                      \
                  #their_field)
#define OWN_FIELD(type, field) FIELD(ours::type, field, ::type, field)

FIELD(memory_location, type, hipMemLocation, type);
FIELD(memory_location, id, hipMemLocation, id);
FIELD(allocation_kind, type, hipMemAllocationProp, type);
FIELD(allocation_kind, location, hipMemAllocationProp, location);
FIELD(memory_access, location, hipMemAccessDesc, location);
FIELD(memory_access, flags, hipMemAccessDesc, flags);
OWN_FIELD(hipPointerAttribute_t, type);
OWN_FIELD(hipPointerAttribute_t, device);
OWN_FIELD(hipDeviceProp_tR0600, name);
OWN_FIELD(hipDeviceProp_tR0600, gcnArchName);
static_assert(sizeof(hipUUID) == 16, "a UUID");
