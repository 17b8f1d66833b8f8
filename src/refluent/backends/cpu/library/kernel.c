// A gang is the threads of a block that run together, one in each lane. At a barrier it returns
// the number of the next phase, and what it needs later stays in its frame.
typedef struct {
$fields
} rf_frame;

RF_EXPORT const i64 rf_frame_bytes = sizeof(rf_frame);

RF_INLINE int run_gang(
    int phase, const rf_worker *$restrict worker, rf_frame *$restrict frame, char *$restrict shared,
    vbool m0, i64 thread_x, i64 thread_y, i64 thread_z, i64 block_x, i64 block_y, i64 block_z,
    i64 block_size_x, i64 block_size_y, i64 block_size_z,
    i64 grid_size_x, i64 grid_size_y, i64 grid_size_z$parameters
) {
$body
    return RF_DONE;
}

// Runs `count` blocks that follow one another along the gangs' axis. They go line by line, all
// together, so that memory is read in long runs which the processor can prefetch.
RF_EXPORT int rf_run_blocks(const rf_worker *worker, const i64 first[3], i64 count) {
    const i64 block_$outer = first[2], block_$middle = first[1], start = first[0];
    const rf_launch *launch = worker->launch;
    const i64 size_x = launch->block[0], size_y = launch->block[1], size_z = launch->block[2];
    const i64 grid_x = launch->grid[0], grid_y = launch->grid[1], grid_z = launch->grid[2];
$unpacking
    int phase = 0, next = RF_DONE;
    do {
        rf_frame *frame = (rf_frame *)worker->frames;
        for (i64 $outer = 0; $outer < size_$outer; $outer++)
        for (i64 $middle = 0; $middle < size_$middle; $middle++)
        for (i64 block_$inner = start; block_$inner < start + count; block_$inner++)
        for (i64 $inner = 0; $inner < size_$inner; $inner += $width) {
            next = run_gang(
                phase, worker, frame, worker->shared, rf_first_lanes(size_$inner - $inner),
                x, y, z, block_x, block_y, block_z, size_x, size_y, size_z,
                grid_x, grid_y, grid_z$arguments);
            if (next == RF_FAULT) return RF_FAULT;
            frame += $has_barriers;
        }
        phase = next;
    } while ($has_barriers && phase != RF_DONE);
    return RF_DONE;
}
