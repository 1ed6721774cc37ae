// Microbenchmarks that keep the whole device busy with one kind of work.

// Each request reads 32 sectors, `sectors` of them from each of some random lines.
// With one from each, all lie in the same bank.
extern "C" __global__ void gather(const float* data, float* out, unsigned lines, int sectors, int past_l1, int steps) {
    unsigned thread = blockIdx.x * blockDim.x + threadIdx.x, state = thread / sectors * 2654435761u + 1;
    float total = 0;
#pragma unroll 8
    for (int n = 0; n < steps; n++) {
        state = state * 1664525u + 1013904223u;
        unsigned line = __umulhi((state ^ state >> 15) * 2246822519u, lines);
        const float* at = data + line * 32ULL + thread % sectors * 8;
        total += past_l1 ? __ldcg(at) : *at;
    }
    out[thread] = total;
}

// Four integer instructions a step.
extern "C" __global__ void compute(unsigned* out, unsigned a, int steps) {
    unsigned thread = blockIdx.x * blockDim.x + threadIdx.x, x = thread, y = ~thread;
#pragma unroll 16
    for (int n = 0; n < steps; n++) {
        x = (x ^ y) * a + y;
        y = (y & x) * a + x;
    }
    out[thread] = x + y;
}
