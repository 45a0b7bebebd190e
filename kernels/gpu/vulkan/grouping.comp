#version 460
#extension GL_GOOGLE_include_directive : require
// What surrounds the tiled multiplication of experts: routing, grouping the choices, and adding up their
// outputs.
#include "prologue.glsl"
#include "route.glsl"
#include "slots.glsl"

ARGUMENTS(RouteArguments, routing);
ARGUMENTS(GroupArguments, grouping);
ARGUMENTS(ActivateRowsArguments, activating);
ARGUMENTS(CombineArguments, combining);
REFERENCE(Tasks, Task, 16);

const int TILE_TOKENS = 64;
// The row of a choice whose expert the slot table does not list.
const int ELSEWHERE = -1;

// For each expert: its count of choices, and its next free row.
shared int counts[MAX_ROUTED_EXPERTS], free_rows[MAX_ROUTED_EXPERTS], used_tasks;

void group_choices() {
    Choices choices = Choices(grouping.choices);
    for (int expert = THREAD; expert < grouping.experts; expert += THREADS) counts[expert] = 0;
    barrier();
    for (int i = THREAD; i < grouping.choice_count; i += THREADS) {
        if (is_listed(grouping.slots, choices.at[i].expert)) atomicAdd(counts[choices.at[i].expert], 1);
    }
    barrier();
    for (int expert = THREAD; expert < grouping.experts; expert += THREADS) {
        int row = 0, task = 0;
        for (int earlier = 0; earlier < expert; earlier++) {
            row += counts[earlier];
            task += divide_up(counts[earlier], TILE_TOKENS);
        }
        free_rows[expert] = row;
        for (int done = 0; done < counts[expert]; done += TILE_TOKENS) {
            Tasks(grouping.tasks).at[task++] =
                Task(row + done, min(TILE_TOKENS, counts[expert] - done), expert, 0);
        }
        if (expert == grouping.experts - 1) used_tasks = task;
    }
    barrier();
    for (int i = used_tasks + THREAD; i < grouping.task_count; i += THREADS)
        Tasks(grouping.tasks).at[i] = Task(0, 0, 0, 0);
    for (int i = THREAD; i < grouping.choice_count; i += THREADS) {
        const int expert = choices.at[i].expert,
                  row = is_listed(grouping.slots, expert) ? atomicAdd(free_rows[expert], 1) : ELSEWHERE;
        Ints(grouping.choice_rows).at[i] = row;
        if (row != ELSEWHERE) Ints(grouping.row_tokens).at[row] = i / grouping.per_token;
    }
}

void activate_rows() {
    const int row = int_or(activating.choice_rows, BLOCK.x, BLOCK.x), width = activating.width;
    if (row == ELSEWHERE) return;
    const bool is_gated = activating.ups != 0;
    // Without ups the gates are loaded in their place, so that no load has a null address.
    const Address gates = row_at(activating.gates, row, width),
                  ups = is_gated ? row_at(activating.ups, row, width) : gates;
    const vec2 scales = expert_factors(activating.scaling, activating.choices, BLOCK.x);
    for (int group = THREAD; group * GROUP < width; group += THREADS) {
        vec4 values[8];
        [[unroll]] for (int part = 0; part < 8; part++) {
            const vec4 gate = scales.x * load_four(gates, group * GROUP + 4 * part, width),
                       up = scales.y * load_four(ups, group * GROUP + 4 * part, width);
            [[unroll]] for (int i = 0; i < 4; i++)
                values[part][i] = activation_of(activating.activation, gate[i], is_gated ? up[i] : 0.0);
        }
        if (activating.groups != 0)
            Groups(activating.groups).at[row * (width / GROUP) + group] = quantize(values);
        else store_group(gates, group * GROUP, width, values);
    }
}

void combine() {
    const int token = BLOCK.x, width = combining.width, column = BLOCK.y * THREADS + THREAD;
    if (column >= width) return;
    float sum = combining.accumulates != 0 ? Floats(combining.output_).at[token * width + column] : 0.0;
    if (combining.gates != 0) sum *= sigmoid(float_or(combining.gates, token, 0));
    for (int i = token * combining.per_token; i < (token + 1) * combining.per_token; i++) {
        const int row = Ints(combining.choice_rows).at[i];
        if (row != ELSEWHERE)
            sum += Choices(combining.choices).at[i].weight *
                   Floats(row_at(combining.rows, row, width)).at[column];
    }
    store_result(combining.output_, token * width + column, sum, combining.fused_add);
}

void main() {
    if (KERNEL == ROUTE) route_token(routing, BLOCK.x);
    else if (KERNEL == GROUP_CHOICES) group_choices();
    else if (KERNEL == ACTIVATE_ROWS) activate_rows();
    else combine();
}
