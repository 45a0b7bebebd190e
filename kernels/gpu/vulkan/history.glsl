// The rings in which sequences keep their last rows.
#include "common.glsl"

Floats in_ring(History history, RunPlace run, int position) {
    return Floats(
        row_at(history.rings, run.sequence * history.length_ + position % history.length_, history.width));
}

Floats history_at(History history, RunPlace run, int position) {
    const int token = position - run.position;
    return token < 0 ? in_ring(history, run, position)
                     : Floats(row_at(history.rows, run.first_row + token, history.width));
}
