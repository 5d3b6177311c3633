// Matrix products of blocks that fit in the cache. The vector type is AVX-512's, AVX2's, or NEON's or SSE's.

#if defined(__AVX512F__)
constexpr long LANES = 16, TILE_VECTORS = 4;
#elif defined(__AVX__)
constexpr long LANES = 8, TILE_VECTORS = 2;
#elif defined(__aarch64__)
constexpr long LANES = 4, TILE_VECTORS = 4;
#else
constexpr long LANES = 4, TILE_VECTORS = 2;
#endif
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

// Rows are padded to whole vectors of any width. `layer_calls.py` has this number too.
INLINE long padded(long n) { return (n + 15) / 16 * 16; }
INLINE long least(long a, long b) { return a < b ? a : b; }

// A matrix, as its first number and the steps to the next row and column.
struct Block {
    float* data;
    long row, column = 1;

    float* operator[](long i) const { return data + i * row; }
    Block from(long i, long j = 0) const { return {data ? data + i * row + j * column : data, row, column}; }
    Block transposed() const { return {data, column, row}; }
};

// The cache lines that this thread will need after its next products. Those prefetch one in each of their steps, so a
// batch that does not fit in the cache is read while they compute.
static thread_local struct Ahead {
    static constexpr long MOST = 4096;
    const float* lines[MOST];
    long next, count;

    void clear() { next = count = 0; }
    __attribute__((noinline)) void add(const float* data, long numbers) {
        const long more = least((numbers + 15) / 16, MOST - count);
        const float** own = lines + count;
#pragma omp simd
        for (long i = 0; i < more; i++) own[i] = data + 16 * i;
        count += more;
    }
} ahead;

template <int ROWS, int VECTORS>
static __attribute__((noinline)) void tiles(long rows, long inner, Block a, Block b, Block start, Block out) {
    constexpr bool prefetches = ROWS * VECTORS >= 12;  // A smaller tile has no load to spare.
    const float **line = ahead.lines + ahead.next, **end = ahead.lines + ahead.count;
    for (long i = 0; i < rows; i += ROWS) {
        Vector sums[ROWS][VECTORS];
#pragma GCC unroll 6
        for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 4
            for (int v = 0; v < VECTORS; v++) sums[r][v] = start.data ? ((Vector*)start[i + r])[v] : Vector{};
        const float *left = a[i], *right = b.data;
        for (long k = 0; k < inner; k++, left += a.column, right += b.row) {
            if (prefetches && line < end) __builtin_prefetch(*line++, 0, 2);
#pragma GCC unroll 6
            for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 4
                for (int v = 0; v < VECTORS; v++) sums[r][v] += left[r * a.row] * ((const Vector*)right)[v];
        }
#pragma GCC unroll 6
        for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 4
            for (int v = 0; v < VECTORS; v++) ((Vector*)out[i + r])[v] = sums[r][v];
    }
    if (prefetches) ahead.next = line - ahead.lines;
}

template <int VECTORS> static void panel(long rows, long inner, Block a, Block b, Block start, Block out) {
    long sixes = rows / 6 * 6, fours = sixes + (rows - sixes) / 4 * 4;
    if (sixes) tiles<6, VECTORS>(sixes, inner, a, b, start, out);
    if (fours > sixes) tiles<4, VECTORS>(fours - sixes, inner, a.from(sixes), b, start.from(sixes), out.from(sixes));
    tiles<1, VECTORS>(rows - fours, inner, a.from(fours), b, start.from(fours), out.from(fours));
}

// out = start + a b, where `start` may be empty or `out` itself. All but `a` have contiguous, padded rows.
static __attribute__((noinline)) void product(
    long rows, long inner, long columns, Block a, Block b, Block start, Block out
) {
    for (long j = 0, vectors; j < columns; j += vectors * LANES) {
        long left = (columns - j + LANES - 1) / LANES;
        vectors = left >= TILE_VECTORS ? TILE_VECTORS : least(left, 2);
        auto multiply = vectors == TILE_VECTORS ? panel<TILE_VECTORS> : vectors == 2 ? panel<2> : panel<1>;
        multiply(rows, inner, a, b.from(0, j), start.from(0, j), out.from(0, j));
    }
}

// Copies a block of four by four whose columns are contiguous. A compiler makes eight shuffles of it.
INLINE void transpose(Block from, Block to) {
    typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
    Four a = *(Four*)from.data, b = *(Four*)(from.data + from.column);
    Four c = *(Four*)(from.data + 2 * from.column), d = *(Four*)(from.data + 3 * from.column);
    Four ab_low = {a[0], b[0], a[1], b[1]}, ab_high = {a[2], b[2], a[3], b[3]};
    Four cd_low = {c[0], d[0], c[1], d[1]}, cd_high = {c[2], d[2], c[3], d[3]};
    *(Four*)to[0] = Four{ab_low[0], ab_low[1], cd_low[0], cd_low[1]};
    *(Four*)to[1] = Four{ab_low[2], ab_low[3], cd_low[2], cd_low[3]};
    *(Four*)to[2] = Four{ab_high[0], ab_high[1], cd_high[0], cd_high[1]};
    *(Four*)to[3] = Four{ab_high[2], ab_high[3], cd_high[2], cd_high[3]};
}

// The loops below are short, so a call of memcpy for each row would cost more than the row.
static __attribute__((noinline)) void copy(long rows, long columns, Block from, Block to) {
    long whole = from.column == 1 ? columns / LANES * LANES : 0;
    for (long i = 0; i < rows && whole; i++)
        for (long j = 0; j < whole; j += LANES) *(Vector*)(to[i] + j) = *(Vector*)(from[i] + j);
    if (from.column != 1 && from.row == 1 && rows % 4 == 0) {
        whole = columns / 4 * 4;
        for (long i = 0; i < rows; i += 4)
            for (long j = 0; j < whole; j += 4) transpose(from.from(i, j), to.from(i, j));
    }
    for (long first = 0; first < rows && whole < columns; first += 16)
        for (long j = whole; j < columns; j++)
            for (long i = first, end = least(first + 16, rows); i < end; i++) to[i][j] = from[i][j * from.column];
}

// Memory for one thread during one call.
struct Scratch {
    void* blocks = nullptr;

    Block take(long rows, long columns, bool zeroed = false) {
        long bytes = 4 * rows * padded(columns);
        char* memory = (char*)__builtin_malloc(bytes + 128);
        if (!memory) __builtin_abort();
        *(void**)memory = blocks;
        blocks = memory;
        float* data = (float*)(((unsigned long)memory + 72) & ~63ul);
        if (zeroed) __builtin_memset(data, 0, bytes);
        return {data, padded(columns)};
    }

    ~Scratch() {
        while (void* memory = blocks) blocks = *(void**)memory, __builtin_free(memory);
    }
};

// A matrix with contiguous, padded rows: itself if it has them, and else a copy.
struct Packed {
    Block spare = {};

    Block of(Block matrix, long rows, long columns, long most_rows, Scratch& scratch) {
        if (matrix.column == 1 && columns == padded(columns)) return matrix;
        if (!spare.data) spare = scratch.take(most_rows, columns, columns != padded(columns));
        copy(rows, columns, matrix, spare);
        return spare;
    }
};

// Writes the places of the nonzeros among `n` numbers, and may write a vector beyond them. Returns their end.
INLINE int* list_nonzeros(const float* x, long n, int* found) {
    long j = 0;
#if defined(__AVX512F__)
    typedef int Places __attribute__((vector_size(64), aligned(4), may_alias));
    for (Places places = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}; j + 16 <= n; j += 16, places += 16) {
        unsigned short bits = __builtin_ia32_cmpps512_mask(*(const Vector*)(x + j), Vector{}, /* != */ 4, -1, 4);
        *(Places*)found = __builtin_ia32_compresssi512_mask(places, places, bits);
        found += __builtin_popcount(bits);
    }
#elif defined(__AVX__)
    for (; j + 64 <= n; j += 64) {
        unsigned long bits = 0;
#pragma GCC unroll 8
        for (int k = 0; k < 64; k += 8)
            bits |= (unsigned long)__builtin_ia32_movmskps256((Vector)(*(const Vector*)(x + j + k) != 0)) << k;
        for (; bits; bits &= bits - 1) *found++ = j + __builtin_ctzl(bits);
    }
#endif
    for (; j < n; j++) *found = j, found += x[j] != 0;
    return found;
}

// Products with a matrix that is mostly zeros, as grids and one-hot codes are. They add the same terms in the same order
// as `product`, so which of the two is used changes no bit.
struct Sparse {
    static constexpr long NARROWEST = 128, ONE_IN = 8;
    Block matrix;
    long rows;
    int *starts, *columns;  // Row i has its nonzeros in columns[starts[i]] up to columns[starts[i + 1]].

    // Finds the nonzeros in rows of `n` contiguous numbers. Returns false as soon as it is plain that a product with
    // `width` columns would gain nothing.
    bool read(Block x, long count, long n, long width, long most_rows, Scratch& scratch) {
        if (n < NARROWEST || width < 2 * LANES || !x.data) return false;
        if (!starts) starts = (int*)scratch.take(1, most_rows + 1).data;
        if (!columns) columns = (int*)scratch.take(most_rows / ONE_IN + 2, n).data;
        matrix = x, rows = count, starts[0] = 0;
        for (long i = 0; i < rows; i++) {
            starts[i + 1] = list_nonzeros(x[i], n, columns + starts[i]) - columns;
            if (starts[i + 1] * ONE_IN > (i + 1) * n) return false;
        }
        return true;
    }

    // out = start + matrix b, in `width` columns.
    void multiply(long width, Block b, Block start, Block out) const {
        long j = 0;
        for (; j + 4 * LANES <= width; j += 4 * LANES) gather<4>(b.from(0, j), start.from(0, j), out.from(0, j));
        for (; j < width; j += LANES) gather<1>(b.from(0, j), start.from(0, j), out.from(0, j));
    }

    // out += matrix' b, in `width` columns.
    void add_transposed(long width, Block b, Block out) const {
        long j = 0;
        for (; j + 4 * LANES <= width; j += 4 * LANES) scatter<4>(b.from(0, j), out.from(0, j));
        for (; j < width; j += LANES) scatter<1>(b.from(0, j), out.from(0, j));
    }

    template <int VECTORS> __attribute__((noinline)) void gather(Block b, Block start, Block out) const {
        for (long i = 0; i < rows; i++) {
            Vector sums[VECTORS];
#pragma GCC unroll 4
            for (int v = 0; v < VECTORS; v++) sums[v] = ((Vector*)start[i])[v];
            for (long k = starts[i]; k < starts[i + 1]; k++)
#pragma GCC unroll 4
                for (int v = 0; v < VECTORS; v++) sums[v] += matrix[i][columns[k]] * ((Vector*)b[columns[k]])[v];
#pragma GCC unroll 4
            for (int v = 0; v < VECTORS; v++) ((Vector*)out[i])[v] = sums[v];
        }
    }

    template <int VECTORS> __attribute__((noinline)) void scatter(Block b, Block out) const {
        for (long i = 0; i < rows; i++) {
            Vector row[VECTORS];
#pragma GCC unroll 4
            for (int v = 0; v < VECTORS; v++) row[v] = ((Vector*)b[i])[v];
            for (const int *k = columns + starts[i], *end = columns + starts[i + 1]; k < end; k++) {
                float x = matrix[i][*k];
                Vector* sums = (Vector*)out[*k];
#pragma GCC unroll 4
                for (int v = 0; v < VECTORS; v++) sums[v] += x * row[v];
            }
        }
    }
};
