// Records each request of each warp in a range of blocks. record.py fills the state.
struct le_recorder {
    long long* words;  // [block][warp][request][lane]
    int* requests;     // made by each warp, recorded or not
    long long first, blocks, depth;
    unsigned long long faults;
    long long array, axis, index;
};
__device__ le_recorder le_state;

__device__ bool le_inside(int array, int axis, long long index, long long extent) {
    if (index >= 0 && index < extent) return true;
    if (atomicAdd(&le_state.faults, 1ULL) == 0) le_state.array = array, le_state.axis = axis, le_state.index = index;
    return false;
}

__device__ void le_record(long long word, int site) {
    long long block = blockIdx.x + gridDim.x * (blockIdx.y + (long long)gridDim.y * blockIdx.z) - le_state.first;
    if (block < 0 || block >= le_state.blocks) return;
    int thread = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z), lane = thread & 31;
    long long warp = block * ((blockDim.x * blockDim.y * blockDim.z + 31) / 32) + thread / 32;
    unsigned together = __activemask();
#if __CUDA_ARCH__ >= 700
    together = __match_any_sync(together, site);
#endif
    int leader = __ffs(together) - 1, request = 0;
    if (lane == leader) request = atomicAdd(&le_state.requests[warp], 1);
    request = __shfl_sync(together, request, leader);
    if (request < le_state.depth) le_state.words[(warp * le_state.depth + request) * 32 + lane] = word;
}
