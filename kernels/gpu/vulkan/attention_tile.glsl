// How attention is divided among blocks. A block takes one KV head, a *tile* of rows (a token's query head
// each) that share it, and a *segment* of the context. The block that finishes last joins the segments.
#include "cache.glsl"

ARGUMENTS(AttendArguments, call);

RunPlace run;
// Rows are counted over the query heads that share this KV head, token by token.
int sharing, first_row, rows;
// This block's part of the context, and the number of blocks that have one.
int segment_start, segment_end, segments;

int token_of(int row) { return (first_row + row) / sharing; }
int length_of(int row) { return position_of(run, call.first_token + token_of(row)) + 1; }

// The end of what a row attends to.
int end_of(int row) {
    if (call.is_bidirectional != 0) return run.first_row + run.tokens;
    if (call.is_sparse == 0) return length_of(row);
    const int end = length_of(0);
    return local_entries(call.pattern, end) +
           min(block_count(call.pattern, end), call.pattern.top_k) * call.pattern.block_entries;
}

// The first position that a row with this end sees. It may be negative.
int window_start(int end) {
    if (call.is_chunked != 0) return (end - 1) / call.window * call.window;
    return end - (call.is_bidirectional != 0 ? run.tokens : call.window);
}

// A row's index among the query heads of all tokens.
int head_of(int row) { return token_of(row) * call.heads + BLOCK.y * sharing + (first_row + row) % sharing; }

bool find_rows(int tile_rows, int tile) {
    if (call.is_sparse != 0) {
        const int token_tiles = divide_up(sharing, tile_rows), token = tile / token_tiles;
        run = run_of(call.batch, call.first_token + token);
        first_row = token * sharing + tile % token_tiles * tile_rows;
        rows = min(tile_rows, (token + 1) * sharing - first_row);
        return true;
    }
    for (int index = 0; index < call.batch.count; index++) {
        run = Runs(call.batch.runs).at[index];
        const int start = run.first_row - call.first_token;
        const int first = max(start, 0) * sharing, last = min(start + run.tokens, call.tokens) * sharing;
        first_row = first + tile * tile_rows;
        rows = min(tile_rows, last - first_row);
        if (rows > 0) return true;
        tile -= divide_up(max(last - first, 0), tile_rows);
    }
    return false;
}

// Returns whether the block has work. Segments start at multiples of a page.
bool find_tile(int tile_rows) {
    sharing = call.heads / call.kv_heads;
    // The last rows see the most positions, so they start first.
    if (!find_rows(tile_rows, grid.x - 1 - BLOCK.x)) return false;
    const int first = call.is_sparse != 0 ? 0 : max(window_start(end_of(0)), 0) / PAGE * PAGE,
              last = end_of(rows - 1);
    const int span = divide_up(divide_up(last - first, grid.z), PAGE) * PAGE;
    segments = divide_up(last - first, span);
    segment_start = first + BLOCK.z * span;
    segment_end = min(segment_start + span, last);
    return segment_start < last;
}

// The page or the entry that has the item with this index in the context.
Address memory_of(int index) {
    if (call.is_sparse == 0) return page_of(call.cache, run, index / PAGE);
    const SparsePattern pattern = call.pattern;
    const int end = length_of(0), entry = index - local_entries(pattern, end);
    if (entry < 0) return entry_of(call.cache, run, end + entry);
    if (!needs_selection(pattern, end)) return entry_of(call.blocks, run, entry);
    const int selection = pattern.by_kv_head != 0 ? token_of(0) * call.kv_heads + BLOCK.y : token_of(0);
    const int block = Ints(call.selected).at[selection * pattern.top_k + entry / pattern.block_entries];
    return entry_of(call.blocks, run, block * pattern.block_entries + entry % pattern.block_entries);
}

// `index` counts from the start of a page.
int line_of(int index) { return call.is_sparse != 0 ? BLOCK.y : BLOCK.y * PAGE + index; }

// A segment's largest score, its sum of weights, and its undivided output.
LiveFloats partial_of(int row, int segment) {
    return LiveFloats(row_at(call.partials, head_of(row) * grid.z + segment, 2 + call.value_cache.width));
}

void store_output(int row, int column, float value, float largest, float sum) {
    const int head = head_of(row);
    const float sink = exp(float_or(call.sinks, head % call.heads, LOWEST) - largest);
    Floats(row_at(call.output_, head, call.value_cache.width)).at[column] = value / (sum + sink);
}

// The whole block calls it, after it has stored its own results.
void join_segments() {
    if (!is_last_block(call.counters + 4 * (BLOCK.x * grid.y + BLOCK.y), segments)) return;
    const int width = call.value_cache.width;
    for (int item = THREAD; item < rows * width; item += THREADS) {
        const int row = item / width, column = item % width;
        LiveFloats partials = partial_of(row, 0);
        float largest = LOWEST, sum = 0, value = 0;
        for (int at = 0; at < segments * (2 + width); at += 2 + width) {
            const float next = max(largest, partials.at[at]), rescale = exp(largest - next),
                        share = exp(partials.at[at] - next);
            largest = next;
            sum = sum * rescale + share * partials.at[at + 1];
            value = value * rescale + share * partials.at[at + 2 + column];
        }
        store_output(row, column, value, largest, sum);
    }
}
