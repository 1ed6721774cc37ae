// Copies between two layouts by the plan of boxes.py. copying.py defines ITEM, INDEX, RANK and EACH.
// A thread keeps its offsets in registers, and its block works through many boxes.
extern "C" __global__ void __launch_bounds__(256) copy_boxes(
    const ITEM* __restrict__ source, ITEM* __restrict__ target, const long long* __restrict__ counts,
    const long long* __restrict__ starts, const long long* __restrict__ corners,
    const long long* __restrict__ limits, const long long* __restrict__ offsets,
    const long long* __restrict__ coordinates, const long long* __restrict__ slots,
    int guard, int size, long long entries, unsigned boxes) {
    __shared__ ITEM buffer[EACH * 256 + EACH * 8];  // a gap after every 32 spreads the banks
    INDEX reads[EACH], writes[EACH];
    int read_at[EACH], write_at[EACH], slot[EACH];
#pragma unroll
    for (int k = 0; k < EACH; k++) {
        int n = min(k * 256 + (int)threadIdx.x, size - 1);
        reads[k] = offsets[n], writes[k] = offsets[size + n];
        read_at[k] = coordinates[n], write_at[k] = coordinates[size + n];
        slot[k] = slots[n] + slots[n] / 32;
    }
    for (unsigned box = blockIdx.x; box < boxes; box += gridDim.x) {
        long long origin = 0, goal = 0;
        int limit = 0;
        unsigned rest = box;
#pragma unroll
        for (int axis = RANK - 1; axis >= 0; axis--) {
            unsigned count = counts[axis];
            long long entry = starts[axis] + rest % count;
            rest /= count;
            origin += corners[entry], goal += corners[entries + entry], limit += limits[entry];
        }
        ITEM held[EACH];
#pragma unroll
        for (int k = 0; k < EACH; k++)
            held[k] = ((limit - read_at[k]) & guard) == guard ? source[origin + reads[k]] : ITEM();
        __syncthreads();
#pragma unroll
        for (int k = 0; k < EACH; k++) buffer[k * 264 + threadIdx.x + threadIdx.x / 32] = held[k];
        __syncthreads();
#pragma unroll
        for (int k = 0; k < EACH; k++)
            if (k * 256 + threadIdx.x < size && ((limit - write_at[k]) & guard) == guard)
                target[goal + writes[k]] = buffer[slot[k]];
    }
}
