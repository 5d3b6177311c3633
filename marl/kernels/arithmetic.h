// What the kernels and generated loops share. The functions have no branches or calls, so loops over them vectorise.
// No standard header is included, since parsing one takes longer than compiling a loop.

#define INLINE static inline __attribute__((always_inline))

// One argument of a kernel.
union Word {
    void* pointer;
    long integer;
    double real;
};

INLINE float from_bits(int bits) { float x; __builtin_memcpy(&x, &bits, 4); return x; }
INLINE int to_bits(float x) { int bits; __builtin_memcpy(&bits, &x, 4); return bits; }

// As in torch, these give NaN if either argument is NaN.
template <class T> INLINE T maximum(T a, T b) {
    T larger = a > b ? a : b;
    return a != a ? a : larger;
}

template <class T> INLINE T minimum(T a, T b) {
    T smaller = a < b ? a : b;
    return a != a ? a : smaller;
}

template <class T> INLINE T sum_of(const T (&lanes)[16]) {
    typedef T Four __attribute__((vector_size(4 * sizeof(T)), aligned(sizeof(T))));
    const Four *fours = (const Four*)lanes, sums = (fours[0] + fours[2]) + (fours[1] + fours[3]);
    return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

// exp(r) - 1 for |r| up to ln(2) / 2, by Taylor's series.
INLINE float small_expm1(float r) {
    float s = r * r;
    return r + s * (1 / 2.f + r * (1 / 6.f) + s * (1 / 24.f + r * (1 / 120.f) + s * (1 / 720.f + r * (1 / 5040.f))));
}

// ln(2) in two parts, of which the first can be multiplied by an exponent without rounding.
constexpr float LN2_HIGH = 0.693359375f, LN2_LOW = -2.12194440e-4f;

INLINE float exp_of(float x) {
    // The logit of a masked action would otherwise pass through denormal numbers, which are slow.
    float near = x < -104.f ? 0.f : x > 89.f ? 89.f : x;
    float rounded = near * 1.44269504f + 12582912.f, whole = rounded - 12582912.f;
    int n = to_bits(rounded) - to_bits(12582912.f), half = n >> 1;
    float fraction = 1 + small_expm1(near - whole * LN2_HIGH - whole * LN2_LOW);
    float y = fraction * from_bits((half + 127) << 23) * from_bits((n - half + 127) << 23);
    return x < -104.f ? 0.f : y;
}

INLINE float log_of(float x) {
    int tiny = x < __FLT_MIN__, bits = to_bits(x * (tiny ? 8388608.f : 1.f));
    int n = (bits - to_bits(0.70710678f)) >> 23;
    float f = from_bits(bits - (n << 23)) - 1, s = f / (2 + f), z = s * s, whole = n - 23 * tiny;
    float rest = z * (2 / 3.f + z * (2 / 5.f + z * (2 / 7.f + z * (2 / 9.f))));
    float y = f - s * (f - rest) + whole * LN2_LOW + whole * LN2_HIGH;
    y = x == __builtin_inff() ? x : y;
    y = x == 0 ? -__builtin_inff() : y;
    return x >= 0 ? y : __builtin_nanf("");
}

INLINE float expm1_of(float x) {
    float small = small_expm1(x), large = exp_of(x) - 1;
    return __builtin_fabsf(x) < 0.34f ? small : large;
}

INLINE float log1p_of(float x) {
    float u = 1 + x, y = log_of(u) * (x / (u - 1));
    return (u == 1) | (u == __builtin_inff()) ? x : y;
}

// x P(x^2) / Q(x^2), fitted to a relative error of 1e-8 up to where tanh is 1 to within fp32's last bit.
INLINE float tanh_of(float x) {
    float size = __builtin_fabsf(x), near = size > 8.3f ? 8.3f : size, s = near * near;
    float p = (((1.47113907e-08f * s + 2.15552798e-05f) * s + 0.00355208339f) * s + 0.134283534f) * s + 1;
    float q = (((8.32127486e-07f * s + 0.000337866293f) * s + 0.0260911235f) * s + 0.46761681f) * s + 1;
    float y = near * p / q;
    return __builtin_copysignf(y > 1 ? 1 : y, x);
}

// A real number rounded towards zero. Out of range C++ leaves that undefined, and torch gives what x86 does.
template <class Integer, class Real> INLINE Integer truncated(Real x) {
    constexpr Integer lowest = (Integer)(1ul << (8 * sizeof(Integer) - 1));
    return (x >= (Real)lowest) & (x < -(Real)lowest) ? (Integer)x : lowest;
}

// The next four set `bad` where torch raises an error, and then go on with a harmless value.
INLINE long checked(long index, long size, int& bad) {
    // GCC 12 vectorises a lookup by a condition with -1 for true. This hides where the index came from.
    asm("" : "+r"(index));
    int outside = (unsigned long)index >= (unsigned long)size;
    bad |= outside;
    return outside ? 0 : index;
}

INLINE bool required(bool condition, int& bad) {
    bad |= !condition;
    return condition;
}

INLINE long floor_divide(long a, long b, int& bad) {
    bad |= b == 0;
    if (b == 0 || b == -1) return -a;  // The processor traps on the lowest integer over -1, too.
    return a / b - ((a % b != 0) & ((a ^ b) < 0));
}

INLINE long remainder_of(long a, long b, int& bad) { return a - floor_divide(a, b, bad) * b; }
