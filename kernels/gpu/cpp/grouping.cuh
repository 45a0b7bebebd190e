// What surrounds the tiled multiplication of experts: routing, grouping the choices by expert, and adding up
// each token's outputs. The host need not know the routing for any of it.
#pragma once
#include "route.cuh"
#include "slots.cuh"
#include "tasks.cuh"

constexpr int GROUPING_THREADS = 512, COMBINE_THREADS = 256, ACTIVATE_ROW_THREADS = 128;
// The row of a choice whose expert the slot table does not list.
constexpr u32 ELSEWHERE = 0xffffffff;

KERNEL(route, RouteArguments, WARP) { route_token(arguments, blockIdx.x); }

struct GroupArguments {
    const Choice* choices;
    const Slot* slots;
    // It gets `task_count` tasks, of which the last may be empty.
    Task* tasks;
    // The token of each row, and the row of each choice.
    u32 *row_tokens, *choice_rows;
    int choice_count, per_token, experts, task_count;
};

// The sum of the lanes up to this one.
INLINE int running_sum(int value) {
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        const int earlier = __shfl_sync(ALL_LANES, value, max(lane_index() - distance, 0));
        if (lane_index() >= distance) value += earlier;
    }
    return value;
}

// One block gives each choice of a listed expert a row, so that an expert's rows are consecutive.
KERNEL(group_choices, GroupArguments, GROUPING_THREADS) {
    // First each expert's count of choices, and then its next free row.
    __shared__ int rows[MAX_ROUTED_EXPERTS];
    const GroupArguments& call = arguments;
    for (int expert = threadIdx.x; expert < call.experts; expert += GROUPING_THREADS) rows[expert] = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < call.choice_count; i += GROUPING_THREADS) {
        const u32 expert = call.choices[i].expert;
        if (call.slots[expert].is_listed()) atomicAdd(&rows[expert], 1);
    }
    __syncthreads();
    if (warp_index() == 0) {
        // Each lane takes a run of experts.
        const int run = divide_up(call.experts, WARP), first = lane_index() * run,
                  end = min(first + run, call.experts);
        int own_rows = 0, own_tasks = 0;
        for (int expert = first; expert < end; expert++) {
            own_rows += rows[expert];
            own_tasks += divide_up(rows[expert], TILE_TOKENS);
        }
        int row = running_sum(own_rows) - own_rows, task = running_sum(own_tasks) - own_tasks;
        for (int expert = first; expert < end; expert++) {
            const int count = rows[expert];
            for (int done = 0; done < count; done += TILE_TOKENS) {
                call.tasks[task++] = {(u32)(row + done), (u32)min(TILE_TOKENS, count - done), (u32)expert, 0};
            }
            rows[expert] = row;
            row += count;
        }
        const int used_tasks = __shfl_sync(ALL_LANES, task, WARP - 1);
        for (int i = used_tasks + lane_index(); i < call.task_count; i += WARP) call.tasks[i] = {};
    }
    __syncthreads();
    for (int i = threadIdx.x; i < call.choice_count; i += GROUPING_THREADS) {
        const u32 expert = call.choices[i].expert;
        const u32 row = call.slots[expert].is_listed() ? atomicAdd(&rows[expert], 1) : ELSEWHERE;
        call.choice_rows[i] = row;
        if (row != ELSEWHERE) call.row_tokens[row] = i / call.per_token;
    }
}

struct ActivateRowsArguments {
    // Both are null for a dense network, whose rows are its tokens.
    const u32* choice_rows;
    const Choice* choices;
    ExpertScaling scaling;
    // The gates are replaced by the hidden values.
    float* gates;
    // Null for an ungated network.
    const float* ups;
    Activation activation;
    // If it is not null, it gets the hidden values in 8 bits.
    Quantized* groups;
    int width, unused;
};

// A block takes one choice.
KERNEL(activate_rows, ActivateRowsArguments, ACTIVATE_ROW_THREADS) {
    const u64 row = arguments.choice_rows ? arguments.choice_rows[blockIdx.x] : blockIdx.x,
              width = arguments.width;
    if (row == ELSEWHERE) return;
    float* values = arguments.gates + row * width;
    for (int i = threadIdx.x; i < (int)width; i += ACTIVATE_ROW_THREADS) {
        float gate = values[i], up = arguments.ups ? arguments.ups[row * width + i] : 0.0f;
        if (arguments.choices) {
            const Choice choice = arguments.choices[blockIdx.x];
            arguments.scaling.apply(choice.expert, choice.weight, gate, up);
        }
        values[i] = arguments.activation(gate, up);
    }
    if (!arguments.groups) return;
    __syncthreads();
    quantize_row(width, arguments.groups + row * (width / GROUP),
                 [&](int i) { return *(const float4*)(values + i); });
}

struct CombineArguments {
    const Choice* choices;
    const u32* choice_rows;
    const float* rows;
    // Null, or for each token the value whose sigmoid weighs what the output has.
    const float* gates;
    float* output;
    FusedAdd fused_add;
    int width, per_token;
    // Whether the result is added to what the output has.
    int accumulates, unused;
};

// Adds up each token's weighted expert outputs. The grid is tokens by runs of columns.
KERNEL(combine, CombineArguments, COMBINE_THREADS) {
    const CombineArguments& call = arguments;
    const u64 width = call.width, column = blockIdx.y * COMBINE_THREADS + threadIdx.x,
              at = blockIdx.x * width + column;
    if (column >= width) return;
    float sum = call.accumulates ? call.output[at] : 0.0f;
    if (call.gates) sum *= sigmoid(call.gates[blockIdx.x]);
    for (int i = blockIdx.x * call.per_token; i < (int)(blockIdx.x + 1) * call.per_token; i++) {
        const u32 row = call.choice_rows[i];
        if (row != ELSEWHERE) sum += call.choices[i].weight * call.rows[row * width + column];
    }
    store_result(call.output, at, sum, call.fused_add);
}
