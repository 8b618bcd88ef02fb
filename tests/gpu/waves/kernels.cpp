/* AMD's kernels, compiled for the host: the builtins that they use, and then their sources. */
extern "C" {
#include "lanes.h"
}

#define __global__
#define __shared__
#define amdgpu_flat_work_group_size(least, most)

typedef short short4 __attribute__((ext_vector_type(4)));
typedef float float4 __attribute__((ext_vector_type(4)));

#define __builtin_amdgcn_workitem_id_x() running.thread
#define __builtin_amdgcn_workgroup_id_x() running.block
#define __builtin_amdgcn_workgroup_size_x() running.threads
#define __builtin_amdgcn_kernarg_segment_ptr() running.argument
#define __builtin_amdgcn_implicitarg_ptr() &running.blocks
#define __builtin_amdgcn_fence(order, scope)
#define __builtin_amdgcn_s_waitcnt(counts)
#define __builtin_amdgcn_s_barrier() lane_execute(BLOCK_BARRIER)
#define __builtin_amdgcn_wave_barrier() lane_execute(WAVE_BARRIER)
#define __builtin_amdgcn_endpgm() lane_execute(END_PROGRAM)

static lane_registers &own_registers() {
    return wave_registers[running.thread % WAVE];
}

static int exchange(lane_instruction instruction, int value, int source) {
    lane_registers &own = own_registers();
    own.value = (uint32_t)value;
    own.source = (uint32_t)source;
    lane_execute(instruction);
    return (int)own.result;
}

static int __builtin_amdgcn_ds_bpermute(int address, int value) {
    return exchange(PERMUTE, value, address / 4 & (WAVE - 1));
}

static int __builtin_amdgcn_readfirstlane(int value) {
    return exchange(READ_FIRST_LANE, value, 0);
}

static float4 multiply(lane_instruction instruction, float4 a, float4 b, float4 sums) {
    lane_registers &own = own_registers();
    __builtin_memcpy(own.a, &a, sizeof a);
    __builtin_memcpy(own.b, &b, sizeof b);
    __builtin_memcpy(own.sums, &sums, sizeof sums);
    lane_execute(instruction);
    __builtin_memcpy(&sums, own.sums, sizeof sums);
    return sums;
}

static float4 __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(short4 a, short4 b, float4 sums, int, int,
                                                        int) {
    typedef unsigned uint4 __attribute__((ext_vector_type(4)));
    auto widen = [](short4 four) { return (float4)(__builtin_convertvector(four, uint4) << 16); };
    return multiply(MFMA_16X16X16, widen(a), widen(b), sums);
}

static float4 __builtin_amdgcn_mfma_f32_16x16x4f32(float a, float b, float4 sums, int, int, int) {
    return multiply(MFMA_16X16X4, a, b, sums);
}

static float flushed(float value) {
    return __builtin_issubnormal(value) ? __builtin_copysignf(0, value) : value;
}

static float __builtin_amdgcn_exp2f(float exponent) {
    return flushed(__builtin_exp2f(exponent));
}

static float __builtin_amdgcn_rcpf(float value) {
    return flushed(1 / flushed(value));
}

#include "backend/gpu/kernels/amd/kernels.cu"

#define KERNEL_ROW(name, arguments, threads, ...)                                                  \
    {"kernel_" #name, sizeof(arguments), threads,                                                  \
     [] { kernel_##name(*(const arguments *)running.argument); }},

const waves_kernel waves_kernels[] = {AMD_KERNELS(KERNEL_ROW){}};
