// What the kernels and generated loops share, on a CPU and on a GPU.
// No standard header is included, since parsing one takes longer than compiling a loop.

// One argument of a kernel.
union Word {
    void* pointer;
    long integer;
    double real;
    float single;
};

#ifdef __CUDACC__
#define INLINE static __device__ __forceinline__
#define __builtin_inff() __int_as_float(0x7f800000)
#define __builtin_nanf(text) __int_as_float(0x7fc00000)
#define __builtin_sqrtf sqrtf
#define __builtin_floorf floorf
#define __builtin_ceilf ceilf
#define __builtin_truncf truncf
#define __builtin_rintf rintf
#define __builtin_fabsf fabsf
#define __builtin_fmaf fmaf
#define __builtin_fmodf fmodf
#define __builtin_powf powf
#define __FLT_MAX__ 3.402823466e38f
#define exp_of expf
#define expm1_of expm1f
#define log_of logf
#define log1p_of log1pf
#define tanh_of tanhf
#define sin_of sinf
#define cos_of cosf
#define atan2_of atan2f
#define erf_of erff
#define erfinv_of erfinvf
#define from_bits __int_as_float
#define to_bits __float_as_int
#else
#define INLINE static inline __attribute__((always_inline))
#define sin_of __builtin_sinf
#define cos_of __builtin_cosf
#define atan2_of __builtin_atan2f
#define erf_of __builtin_erff

INLINE float from_bits(int bits) { float x; __builtin_memcpy(&x, &bits, 4); return x; }
INLINE int to_bits(float x) { int bits; __builtin_memcpy(&bits, &x, 4); return bits; }
#endif

INLINE float from_bfloat16(unsigned short x) { return from_bits((unsigned)x << 16); }

INLINE unsigned short to_bfloat16(float x) {
    unsigned bits = to_bits(x);
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// As in torch, these give NaN if either argument is NaN.
template <class T> INLINE T maximum(T a, T b) {
    T larger = a > b ? a : b;
    return a != a ? a : larger;
}

template <class T> INLINE T minimum(T a, T b) {
    T smaller = a < b ? a : b;
    return a != a ? a : smaller;
}

#ifndef __CUDACC__
// These have no branches or calls, so loops over them vectorise.

template <class T, class Join> INLINE T folded(const T (&lanes)[16], Join join) {
    typedef T Four __attribute__((vector_size(4 * sizeof(T)), aligned(sizeof(T))));
    const Four *fours = (const Four*)lanes, all = join(join(fours[0], fours[2]), join(fours[1], fours[3]));
    return join(join(all[0], all[2]), join(all[1], all[3]));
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
    int n = (unsigned)to_bits(rounded) - to_bits(12582912.f), half = n >> 1;
    float fraction = 1 + small_expm1(near - whole * LN2_HIGH - whole * LN2_LOW);
    float y = fraction * from_bits((half + 127u) << 23) * from_bits((n - half + 127u) << 23);
    return x < -104.f ? 0.f : y;
}

INLINE float log_of(float x) {
    int tiny = x < __FLT_MIN__, bits = to_bits(x * (tiny ? 8388608.f : 1.f));
    int n = (int)((unsigned)bits - to_bits(0.70710678f)) >> 23;
    float f = from_bits(bits - ((unsigned)n << 23)) - 1, s = f / (2 + f), z = s * s, whole = n - 23 * tiny;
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

// The polynomials of Giles, "Approximating the erfinv function" (2011).
INLINE float erfinv_of(float x) {
    float w = -log_of((1 - x) * (1 + x)), a = w - 2.5f, b = __builtin_sqrtf(w) - 3;
    float centre = ((2.81022636e-08f * a + 3.43273939e-07f) * a - 3.5233877e-06f) * a - 4.39150654e-06f;
    centre = ((((centre * a + 0.00021858087f) * a - 0.00125372503f) * a - 0.00417768164f) * a + 0.246640727f) * a;
    float tail = ((-0.000200214257f * b + 0.000100950558f) * b + 0.00134934322f) * b - 0.00367342844f;
    tail = ((((tail * b + 0.00573950773f) * b - 0.0076224613f) * b + 0.00943887047f) * b + 1.00167406f) * b;
    return x * (w == __builtin_inff() ? w : w < 5 ? centre + 1.50140941f : tail + 2.83297682f);
}
#endif

// With the sign of `b`, as in Python.
INLINE float modulo_of(float a, float b) {
    float rest = __builtin_fmodf(a, b);
    return (rest != 0) & ((rest < 0) != (b < 0)) ? rest + b : rest;
}

// A real number rounded towards zero. Out of range C++ leaves that undefined, and torch gives what x86 does.
template <class Integer, class Real> INLINE Integer truncated(Real x) {
    constexpr Integer lowest = (Integer)(1ul << (8 * sizeof(Integer) - 1));
    return (x >= (Real)lowest) & (x < -(Real)lowest) ? (Integer)x : lowest;
}

// The next four set `bad` where torch raises an error, and then go on with a harmless value.
INLINE long checked(long index, long size, int& bad) {
#ifndef __CUDACC__
    // GCC 12 vectorises a lookup by a condition with -1 for true. This hides where the index came from.
    asm("" : "+r"(index));
#endif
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
    if (b == 0 || b == -1) return -(unsigned long)a;  // The processor traps on the lowest integer over -1, too.
    return a / b - ((a % b != 0) & ((a ^ b) < 0));
}

INLINE long remainder_of(long a, long b, int& bad) { return a - (unsigned long)floor_divide(a, b, bad) * b; }
