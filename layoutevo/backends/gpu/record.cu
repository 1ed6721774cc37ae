// What a kernel calls once ptx/recording.py has rewritten it. record.py fills the state.
struct le_recorder {
    long long* words;   // [block][warp][request][lane]
    int* requests;      // for each warp, the number of its next request; the first to be kept has 0
    long long* faults;  // for each array: how many accesses were out of range, and the byte of one
    long long first, blocks, depth;
    long long is_shared;  // which kind of memory is being recorded
    unsigned long long* sums;  // if set, nothing is recorded, and a hash of every store is added to one of these
};
__device__ le_recorder le_state;

__device__ __forceinline__ long long le_block() {
    return blockIdx.x + gridDim.x * (blockIdx.y + (long long)gridDim.y * blockIdx.z) - le_state.first;
}

// What this block reports: 0 nothing, 1 its stores, 2 all its accesses.
extern "C" __device__ int le_is_sampled() { return le_state.sums ? 1 : 2 * (le_block() >= 0 && le_block() < le_state.blocks); }

extern "C" __device__ void le_fault(long long byte, int array) {
    long long* own = le_state.faults + 2 * array;
    if (!own[0] && atomicAdd((unsigned long long*)own, 1ULL) == 0) own[1] = byte;
}

extern "C" __device__ void le_record(long long word, int site, int is_shared) {
    if (le_state.sums) {
        unsigned long long hash = ((word & (1LL << LE_SITE_SHIFT) - 1) + 1) * 0x9E3779B97F4A7C15ULL;
        atomicAdd(le_state.sums + (hash >> (64 - LE_SUM_BITS)), (hash ^ hash >> 31) * 0xBF58476D1CE4E5B9ULL);
        return;
    }
    if (is_shared != le_state.is_shared) return;
    int thread = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z), lane = thread & 31;
    long long warp = le_block() * ((blockDim.x * blockDim.y * blockDim.z + 31) / 32) + thread / 32;
    unsigned together = __activemask();
#if __CUDA_ARCH__ >= 700
    together = __match_any_sync(together, site);
#endif
    int leader = __ffs(together) - 1, request = 0;
    if (lane == leader) request = atomicAdd(&le_state.requests[warp], 1);
    request = __shfl_sync(together, request, leader);
    if (request >= 0 && request < le_state.depth) le_state.words[(warp * le_state.depth + request) * 32 + lane] = word;
}
