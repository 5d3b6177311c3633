// How a generated kernel divides its work. On a CPU, where tests run it, blocks and threads are loops in a shuffled order.

#ifdef __CUDACC__
#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads)
#define EACH_BLOCK(blocks) const unsigned block = blockIdx.x, thread = threadIdx.x;
#define EACH_THREAD(threads)
#define BARRIER __syncthreads();
#define SHARED(name, bytes) __shared__ __align__(16) char name[bytes];
#else
// Steps through the numbers below `count` from a random one, by a random stride that is prime to it.
struct Shuffled {
    unsigned count, left, stride, at;

    explicit Shuffled(unsigned n) : count(n), left(n) {
        static unsigned long state = 1;
        do state = state * 6364136223846793005ul + 1442695040888963407ul, stride = (state >> 33) % n + 1;
        while (common(stride, n) > 1);
        at = (state >> 12) % n;
    }
    static unsigned common(unsigned a, unsigned b) { return b ? common(b, a % b) : a; }
    bool next(unsigned& number) { return number = at = (at + stride) % count, left-- > 0; }
};
#define KERNEL(threads) extern "C" void
#define EACH_BLOCK(blocks) unsigned block, thread; for (Shuffled order(blocks); order.next(block);)
#define EACH_THREAD(threads) for (Shuffled order(threads); order.next(thread);)
#define BARRIER
#define SHARED(name, bytes) alignas(16) char name[bytes]; __builtin_memset(name, 255, bytes);
#endif
