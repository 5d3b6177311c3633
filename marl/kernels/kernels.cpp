// Stacked MLPs, recurrent layers and matrix products, and the loop that runs a compiled program.
//
// A block of rows passes through all layers while it is in the cache. How rows are divided depends on their number
// alone, so no result depends on the threads or on the other members of a stack.

#include "arithmetic.h"
#include "products.h"

constexpr long BLOCK = 96, SEQUENCES = 24, MOST_LAYERS = 65;
constexpr long WORK_FOR_THREADS = 1 << 19;  // In multiplications. Less takes about as long as waking a thread.
constexpr long CACHED = 1 << 17;  // A tensor of fewer numbers is likely to be in the cache, and is not prefetched.
enum Activation { RELU, TANH };

// A tensor [member, row, column] of contiguous members, as `cpu/program.py` passes it. An absent one has no data.
struct Tensor {
    float* data;
    long members, rows, columns, stride;

    Block of(long member) const { return {data ? data + member * stride : data, columns}; }
    bool is_large() const { return members * rows * columns >= CACHED; }
};

// Takes a kernel's arguments in order.
struct Reader {
    const Word* next;

    long integer() { return next++->integer; }
    const Tensor* tensors(long count) { return (const Tensor*)((next += 5 * count) - 5 * count); }
    Tensor tensor() { return *tensors(1); }
};

// The rows of all members, in pieces for threads to share.
struct Pieces {
    long rows, size, each, count;

    Pieces(const Tensor& x, long blocks, long block = BLOCK) : rows(x.rows) {
        size = block * maximum(blocks, (rows + 64 * block - 1) / (64 * block));
        each = (rows + size - 1) / size, count = each * x.members;
    }
    long member(long piece) const { return piece / each; }
    long begin(long piece) const { return piece % each * size; }
    long end(long piece) const { return least(begin(piece) + size, rows); }
};

// One thread's view of a linear layer.
struct Layer {
    Tensor weights, biases;
    long n_in, n_out, member;
    Packed packed_weight, packed_bias;
    Block weight, bias, sums;
    Sparse sparse;

    void start(const Tensor* parameters) {
        *this = {parameters[0], parameters[1], parameters[0].rows, parameters[0].columns, -1};
    }

    void forward(long own, long rows, Block x, Block out, Scratch& scratch) {
        if (own != member) {
            weight = packed_weight.of(weights.of(member = own), n_in, n_out, n_in, scratch);
            bias = {packed_bias.of(biases.of(own), 1, n_out, 1, scratch).data, 0};
        }
        if (sparse.read(x, rows, n_in, n_out, BLOCK, scratch)) sparse.multiply(n_out, weight, bias, out);
        else product(rows, x.data ? n_in : 0, n_out, x, weight, bias, out);
    }

    // `sums` has the gradient of the weight, and then that of the bias. An empty `x` counts as zeros.
    void accumulate(bool first, long rows, Block x, Block gradient, Scratch& scratch) {
        static float one = 1;
        if (!sums.data) sums = scratch.take(n_in + 1, n_out);
        Block start = first ? Block{} : sums;
        if (sparse.read(x, rows, n_in, n_out, BLOCK, scratch)) {
            if (first) __builtin_memset(sums.data, 0, 4 * n_in * sums.row);
            sparse.add_transposed(n_out, gradient, sums);
        } else
            product(n_in, x.data ? rows : 0, n_out, x.transposed(), gradient, start, sums);
        product(1, rows, n_out, {&one, 0, 0}, gradient, start.from(n_in), sums.from(n_in));
    }

    void backward(long own, long rows, Block gradient, Block start, Block out, Scratch& scratch) {
        if (own != member)
            weight = packed_weight.of(weights.of(member = own).transposed(), n_out, n_in, n_out, scratch);
        product(rows, n_out, n_in, gradient, weight, start, out);
    }

    // `total` has the weight's gradient and then the bias's, unpadded. Returns its end.
    __attribute__((noinline)) float* add_to(float* total, bool first) const {
        const long rows = n_out == sums.row ? 1 : n_in + 1, length = (n_in + 1) * n_out / rows;
        for (long i = 0; i < rows; i++, total += length) {
            float* sum = sums[i];
#pragma omp simd
            for (long j = 0; j < length; j++) total[j] = first ? sum[j] : total[j] + sum[j];
        }
        return total;
    }
};

static bool worth_threads(const Pieces& pieces, const Tensor* parameters, long layers) {
    long work = 0;
    for (long l = 0; l < layers; l++) work += parameters[2 * l].rows * parameters[2 * l].columns;
    return pieces.count > 1 && work * pieces.rows * parameters[0].members >= WORK_FOR_THREADS;
}

// The outputs of a hidden layer. Each member's share of `saved` holds those of one layer after another.
static Block hidden(const Tensor& saved, const Layer* layers, long layer, long member) {
    float* data = saved.of(member).data;
    for (long l = 0; l < layer; l++) data += saved.rows * padded(layers[l].n_out);
    return {data, padded(layers[layer].n_out)};
}

static __attribute__((noinline)) void activate(long activation, long count, float* x) {
    count &= ~15l;  // It is so already, and the compiler then needs no loop for a remainder.
    if (activation == TANH)
#pragma omp simd
        for (long i = 0; i < count; i++) x[i] = tanh_of(x[i]);
    else
#pragma omp simd
        for (long i = 0; i < count; i++) x[i] = x[i] < 0 ? 0 : x[i];
}

static __attribute__((noinline)) void differentiate(long activation, long count, const float* y, float* gradient) {
    count &= ~15l;
    if (activation == TANH)
#pragma omp simd
        for (long i = 0; i < count; i++) gradient[i] *= 1 - y[i] * y[i];
    else
#pragma omp simd
        for (long i = 0; i < count; i++) gradient[i] = y[i] <= 0 ? 0 : gradient[i];
}

extern "C" int mlp(const Word* words, long, long threads, long) {
    Reader read{words};
    const long activation = read.integer(), count = read.integer() / 2;
    const Tensor x = read.tensor(), y = read.tensor(), saved = read.tensor(), *parameters = read.tensors(2 * count);
    const bool keep = saved.data, direct = y.columns == padded(y.columns);
    const Pieces pieces(x, 1);
#pragma omp parallel num_threads(worth_threads(pieces, parameters, count) ? threads : 1)
    {
        Scratch scratch;
        Layer layers[MOST_LAYERS];
        Block spare[MOST_LAYERS];
        for (long l = 0; l < count; l++) {
            layers[l].start(parameters + 2 * l);
            if (l < count - 1 ? !keep : !direct) spare[l] = scratch.take(BLOCK, layers[l].n_out);
        }
#pragma omp for schedule(static) nowait
        for (long piece = 0; piece < pieces.count; piece++)
            for (long m = pieces.member(piece), i = pieces.begin(piece); i < pieces.end(piece); i += BLOCK) {
                long rows = least(BLOCK, x.rows - i);
                Block in = x.of(m).from(i);
                for (long l = 0; l < count; l++) {
                    Block out = keep && l < count - 1 ? hidden(saved, layers, l, m).from(i) : spare[l];
                    if (l == count - 1 && direct) out = y.of(m).from(i);
                    layers[l].forward(m, rows, in, out, scratch);
                    if (l < count - 1) activate(activation, rows * out.row, out.data);
                    in = out;
                }
                if (!direct) copy(rows, y.columns, in, y.of(m).from(i));
            }
    }
    return 0;
}

static void prefetch_rows(const Tensor& x, Block of_member, long first) {
    if (x.is_large() && first < x.rows) ahead.add(of_member[first], least(BLOCK, x.rows - first) * of_member.row);
}

extern "C" int mlp_backward(const Word* words, long, long threads, long) {
    Reader read{words};
    const long activation = read.integer(), count = read.integer() / 2;
    const Tensor gradient = read.tensor(), x = read.tensor(), saved = read.tensor(), x_gradient = read.tensor();
    const Tensor *parameters = read.tensors(2 * count), totals = read.tensor();
    const bool of_input = x_gradient.data;
    const Pieces pieces(x, 2);
#pragma omp parallel num_threads(worth_threads(pieces, parameters, count) ? threads : 1)
    {
        Scratch scratch;
        Packed last;
        Layer layers[MOST_LAYERS];
        Block spare[MOST_LAYERS];
        for (long l = 0; l < count; l++) {
            layers[l].start(parameters + 2 * l);
            if (l || of_input) spare[l] = scratch.take(BLOCK, layers[l].n_in, layers[l].n_in % 16);
        }
#pragma omp for schedule(static, 1) ordered nowait
        for (long piece = 0; piece < pieces.count; piece++) {
            long m = pieces.member(piece), begin = pieces.begin(piece);
            for (long i = begin; i < pieces.end(piece); i += BLOCK) {
                long rows = least(BLOCK, x.rows - i);
                ahead.clear();
                prefetch_rows(gradient, gradient.of(m), i + BLOCK);
                prefetch_rows(x, x.of(m), i + BLOCK);
                prefetch_rows(x_gradient, x_gradient.of(m), i);
                for (long l = 0; l < count - 1; l++) prefetch_rows(saved, hidden(saved, layers, l, m), i + BLOCK);
                Block out = last.of(gradient.of(m).from(i), rows, gradient.columns, BLOCK, scratch);
                for (long l = count - 1; l >= 0; l--) {
                    Block in = (l ? hidden(saved, layers, l - 1, m) : x.of(m)).from(i);
                    if (totals.data) layers[l].accumulate(i == begin, rows, in, out, scratch);
                    if (l || of_input) layers[l].backward(m, rows, out, {}, spare[l], scratch), out = spare[l];
                    if (l) differentiate(activation, rows * in.row, in.data, out.data);
                }
                if (of_input) copy(rows, x.columns, out, x_gradient.of(m).from(i));
            }
            float* total = totals.of(m).data;
#pragma omp ordered
            for (long l = 0; l < count && total; l++) total = layers[l].add_to(total, begin == 0);
        }
    }
    return 0;
}

// Near 0 this is exact to 1e-7, though its logarithm is not.
INLINE float gate(float x) { return 0.5f + 0.5f * tanh_of(0.5f * x); }

// The sequences of a recurrent layer, whose tensors are [member, outer, time, inner, ...]. A row is one sequence.
struct Sequences {
    long steps, inner, size, gates, width;  // `width` is the state's.
    Tensor rows;

    Sequences(long steps, long inner, const Tensor& any, const Tensor& weight)
        : steps(steps), inner(inner), size(weight.rows), gates(weight.columns), width(gates == 4 * size ? 2 * size : size),
          rows{nullptr, any.members, any.rows * inner} {}

    // Step `t` of a row, in a tensor with so many numbers for each step.
    float* at(const Tensor& x, long member, long row, long t, long numbers) const {
        return x.of(member).data + ((row / inner * steps + t) * inner + row % inner) * numbers;
    }
    void prefetch(const Tensor& x, long member, long first, long count, long t, long numbers) const {
        if (!x.is_large() || t < 0) return;
        for (long row = first; row < first + count; row++) ahead.add(at(x, member, row, t, numbers), numbers);
    }
    bool worth_threads(const Pieces& pieces) const {
        return pieces.count > 1 && rows.members * rows.rows * steps * size * gates >= WORK_FOR_THREADS;
    }
};

// `kept` gets the content, the reset and update gates, and the content that was recalled from the state.
INLINE void gru_step(long size, const float* given, const float* recalled, const float* old, float* kept, float* out) {
#pragma omp simd
    for (long j = size; j < 3 * size; j++) kept[j] = gate(given[j] + recalled[j]);
#pragma omp simd
    for (long j = 0; j < size; j++) {
        float content = tanh_of(given[j] + kept[size + j] * recalled[j]);
        kept[j] = content, kept[3 * size + j] = recalled[j];
        out[j] = content + kept[2 * size + j] * (old[j] - content);
    }
}

// `kept` gets the write and forget gates, the content and the read gate.
INLINE void lstm_step(long size, const float* given, const float* recalled, const float* old, float* kept, float* out) {
#pragma omp simd
    for (long j = 0; j < 2 * size; j++) kept[j] = gate(given[j] + recalled[j]);
#pragma omp simd
    for (long j = 0; j < size; j++) {
        float content = kept[2 * size + j] = tanh_of(given[2 * size + j] + recalled[2 * size + j]);
        float read = kept[3 * size + j] = gate(given[3 * size + j] + recalled[3 * size + j]);
        float cell = out[size + j] = kept[size + j] * old[size + j] + kept[j] * content;
        out[j] = read * tanh_of(cell);
    }
}

extern "C" int recur(const Word* words, long, long threads, long) {
    Reader read{words};
    const long steps = read.integer(), inner = read.integer(), count = read.integer();
    const Tensor inputs = read.tensor(), start = read.tensor(), keep = read.tensor(), present = read.tensor();
    const Tensor states = read.tensor(), saved = read.tensor(), *parameters = read.tensors(count);
    const Sequences all(steps, inner, inputs, parameters[0]);
    const long size = all.size, width = all.width;
    const Pieces pieces(all.rows, 1, SEQUENCES);
#pragma omp parallel num_threads(all.worth_threads(pieces) ? threads : 1)
    {
        Scratch scratch;
        Layer from_state;
        from_state.start(parameters);
        Block state = scratch.take(SEQUENCES, width), recalled = scratch.take(SEQUENCES, all.gates);
        float* unsaved = scratch.take(1, 4 * size).data;
#pragma omp for schedule(static) nowait
        for (long piece = 0; piece < pieces.count; piece++)
            for (long m = pieces.member(piece), i = pieces.begin(piece); i < pieces.end(piece); i += SEQUENCES)
                for (long t = 0, rows = least(SEQUENCES, all.rows.rows - i); t < steps; t++) {
                    for (long r = 0; r < rows; r++) {
                        const float* last = t ? all.at(states, m, i + r, t - 1, width) : start.of(m).data;
                        float factor = keep.data ? *all.at(keep, m, i + r, t, 1) : 1, *own = state[r];
                        if (!last) __builtin_memset(own, 0, 4 * width);
                        else
#pragma omp simd
                            for (long j = 0; j < width; j++) own[j] = last[(t ? 0 : (i + r) * width) + j] * factor;
                    }
                    ahead.clear();
                    all.prefetch(inputs, m, i, rows, t, all.gates);
                    all.prefetch(states, m, i, rows, t, width);
                    all.prefetch(saved, m, i, rows, t, 4 * size);
                    from_state.forward(m, rows, t || start.data ? state : Block{}, recalled, scratch);
                    for (long r = 0; r < rows; r++) {
                        float *kept = saved.data ? all.at(saved, m, i + r, t, 4 * size) : unsaved, *old = state[r];
                        float *given = all.at(inputs, m, i + r, t, all.gates), *out = all.at(states, m, i + r, t, width);
                        if (width == size) gru_step(size, given, recalled[r], old, kept, out);
                        else lstm_step(size, given, recalled[r], old, kept, out);
                        if (!present.data) continue;
                        float share = *all.at(present, m, i + r, t, 1);
#pragma omp simd
                        for (long j = 0; j < width; j++) out[j] = old[j] + share * (out[j] - old[j]);
                    }
                }
    }
    return 0;
}

// These two turn `g` from the gradient of the next state into that of the old one, but for its product with the weight.
// They return the gradient of `share`.
INLINE float gru_back(long size, float share, const float* kept, const float* old, float* g, float* a, float* b) {
    float of_share = 0;
#pragma omp simd reduction(+ : of_share)
    for (long j = 0; j < size; j++) {
        float content = kept[j], reset = kept[size + j], update = kept[2 * size + j], own = g[j] * share;
        float of_content = own * (1 - update) * (1 - content * content);
        of_share += g[j] * (1 - update) * (content - old[j]);
        a[j] = of_content, b[j] = of_content * reset, g[j] = g[j] - own + own * update;
        a[size + j] = b[size + j] = of_content * kept[3 * size + j] * reset * (1 - reset);
        a[2 * size + j] = b[2 * size + j] = own * (old[j] - content) * update * (1 - update);
    }
    return of_share;
}

INLINE float lstm_back(long size, float share, const float* kept, const float* old, float* g, float* a, float* b) {
    float of_share = 0;
#pragma omp simd reduction(+ : of_share)
    for (long j = 0; j < size; j++) {
        float write = kept[j], forget = kept[size + j], content = kept[2 * size + j], read = kept[3 * size + j];
        float cell = forget * old[size + j] + write * content, shown = tanh_of(cell), own = g[j] * share;
        float of_cell = g[size + j] * share + own * read * (1 - shown * shown);
        of_share += g[j] * (read * shown - old[j]) + g[size + j] * (cell - old[size + j]);
        a[j] = b[j] = of_cell * content * write * (1 - write);
        a[size + j] = b[size + j] = of_cell * old[size + j] * forget * (1 - forget);
        a[2 * size + j] = b[2 * size + j] = of_cell * write * (1 - content * content);
        a[3 * size + j] = b[3 * size + j] = own * shown * read * (1 - read);
        g[j] -= own, g[size + j] = g[size + j] * (1 - share) + of_cell * forget;
    }
    return of_share;
}

extern "C" int recur_backward(const Word* words, long, long threads, long) {
    Reader read{words};
    const long steps = read.integer(), inner = read.integer(), count = read.integer();
    const Tensor gradient = read.tensor(), before = read.tensor(), saved = read.tensor(), keep = read.tensor();
    const Tensor present = read.tensor(), of_inputs = read.tensor(), of_recalled = read.tensor(), of_start = read.tensor();
    const Tensor of_present = read.tensor(), weight = *read.tensors(count), parameters[] = {weight, weight};
    const Sequences all(steps, inner, gradient, weight);
    const long size = all.size, width = all.width, gates = all.gates;
    const Pieces pieces(all.rows, 1, SEQUENCES);
#pragma omp parallel num_threads(all.worth_threads(pieces) ? threads : 1)
    {
        Scratch scratch;
        Layer from_state;
        from_state.start(parameters);
        Block carried = scratch.take(SEQUENCES, width), recalled = scratch.take(SEQUENCES, gates);
        Block through = scratch.take(SEQUENCES, size, true);
#pragma omp for schedule(static) nowait
        for (long piece = 0; piece < pieces.count; piece++)
            for (long m = pieces.member(piece), i = pieces.begin(piece); i < pieces.end(piece); i += SEQUENCES) {
                long rows = least(SEQUENCES, all.rows.rows - i);
                __builtin_memset(carried.data, 0, 4 * rows * carried.row);
                for (long t = steps - 1; t >= 0; t--) {
                    for (long r = 0; r < rows; r++) {
                        float *g = carried[r], *given = all.at(gradient, m, i + r, t, width);
#pragma omp simd
                        for (long j = 0; j < width; j++) g[j] += given[j];
                        float share = present.data ? *all.at(present, m, i + r, t, 1) : 1;
                        float *kept = all.at(saved, m, i + r, t, 4 * size), *old = all.at(before, m, i + r, t, width);
                        float* a = all.at(of_inputs, m, i + r, t, gates);
                        float of_share = width == size ? gru_back(size, share, kept, old, g, a, recalled[r])
                                                       : lstm_back(size, share, kept, old, g, a, recalled[r]);
                        if (of_present.data) *all.at(of_present, m, i + r, t, 1) = of_share;
                        if (of_recalled.data) __builtin_memcpy(all.at(of_recalled, m, i + r, t, gates), recalled[r], 4 * gates);
                    }
                    if (!t && !of_start.data) break;
                    ahead.clear();
                    all.prefetch(gradient, m, i, rows, t - 1, width);
                    all.prefetch(before, m, i, rows, t - 1, width);
                    all.prefetch(saved, m, i, rows, t - 1, 4 * size);
                    all.prefetch(of_inputs, m, i, rows, t - 1, gates);
                    all.prefetch(of_recalled, m, i, rows, t - 1, gates);
                    from_state.backward(m, rows, recalled, {}, through, scratch);
                    for (long r = 0; r < rows; r++) {
                        float *g = carried[r], *more = through[r], factor = keep.data ? *all.at(keep, m, i + r, t, 1) : 1;
#pragma omp simd
                        for (long j = 0; j < size; j++) g[j] = (g[j] + more[j]) * factor;
                        for (long j = size; j < width; j++) g[j] *= factor;
                    }
                }
                if (of_start.data) copy(rows, width, carried, Block{of_start.of(m).data, width}.from(i));
            }
    }
    return 0;
}

// out[member, row, column] = a b, for operands with any strides.
extern "C" int bmm(const Word* words, long, long threads, long) {
    struct Operand {
        float* data;
        long members, rows, columns, member, row, column;

        Block of(long m) const { return {data + m * member, row, column}; }
    };
    const Operand a = *(const Operand*)words, b = *(const Operand*)(words + 7);
    const Tensor out = *(const Tensor*)(words + 14);
    const long inner = a.columns, depth = least(inner, 256), columns = out.columns;
    const long size = least(out.rows > 4 * BLOCK || out.members > 1 ? BLOCK : (out.rows + 11) / 12 * 6, out.rows);
    const long each = (out.rows + size - 1) / size;
    const bool large = each * out.members > 1 && out.members * out.rows * inner * columns >= WORK_FOR_THREADS;
#pragma omp parallel num_threads(large ? threads : 1)
    {
        Scratch scratch;
        Packed packed;
        Block right = {}, spare = columns % 16 ? scratch.take(size, columns) : Block{};
        const float* held = nullptr;
#pragma omp for schedule(static) nowait
        for (long piece = 0; piece < each * out.members; piece++) {
            long m = piece / each, i = piece % each * size, rows = least(size, out.rows - i);
            Block sums = spare.data ? spare : out.of(m).from(i);
            for (long k = 0; k < inner; k += depth) {
                long count = least(depth, inner - k);
                Block part = b.of(m).from(k);
                if (part.data != held || inner > depth) right = packed.of(part, count, columns, depth, scratch);
                held = part.data;
                product(rows, count, columns, a.of(m).from(i, k), right, k ? sums : Block{}, sums);
            }
            if (spare.data) copy(rows, columns, spare, out.of(m).from(i));
        }
    }
    return 0;
}

// Each step is a function, its number of arguments, the length of its outer loop if threads may share that, and its
// arguments. One with no such length is told the number of threads. Returns 1 as soon as one finds a fault, and else 0.
static int run_rounds(const Word* steps, long words, long first, long count, long threads) {
    for (long round = first; round < first + count; round++)
        for (const Word* step = steps; step < steps + words; step += 3 + step[1].integer) {
            auto function = (int (*)(const Word*, long, long, long))step[0].pointer;
            long length = step[2].integer, parts = least(threads, length);
            int bad = 0;
            if (parts > 1) {
#pragma omp parallel for num_threads(threads) schedule(static) reduction(| : bad)
                for (long p = 0; p < parts; p++)
                    bad |= function(step + 3, length * p / parts, length * (p + 1) / parts, round);
            } else
                bad = function(step + 3, 0, length ? length : threads, round);
            if (bad) return 1;
        }
    return 0;
}

// Each block of envs has a table of steps. If there are several, a thread takes each through all rounds alone.
extern "C" int run(const Word* tables, long words, long blocks, long first, long count, long threads) {
    if (blocks == 1) return run_rounds(tables, words, first, count, threads);
    int bad = 0;
#pragma omp parallel for num_threads(threads) schedule(dynamic) reduction(| : bad)
    for (long block = 0; block < blocks; block++) bad |= run_rounds(tables + block * words, words, first, count, 1);
    return bad;
}
