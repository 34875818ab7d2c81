// Runs a CUDA source file on the CPU, one thread block at a time. Each CUDA thread is a coroutine.
// It covers only the built-in functions that svmsolve's kernels use.

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <cstring>
#include <functional>
#include <type_traits>
#include <utility>

#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(...)
#define __align__(bytes)

using std::exp2, std::fabs, std::fmax, std::fmin, std::max, std::min, std::tanh;

struct Index {
    unsigned x, y;
};
static Index threadIdx, blockIdx, blockDim, gridDim;

constexpr int MAX_THREADS = 1024, STACK_BYTES = 32768;
static char stacks[MAX_THREADS][STACK_BYTES];
static jmp_buf scheduler, coroutines[MAX_THREADS];
static bool is_running[MAX_THREADS];
static std::function<void()> kernel_body;

static void yield_thread() {
    if (!_setjmp(coroutines[threadIdx.x])) _longjmp(scheduler, 1);
}

static void run_coroutine() {
    for (;; is_running[threadIdx.x] = false) {
        yield_thread();
        kernel_body();
    }
}

// swapcontext makes a system call, so it only starts each coroutine.
static void start_coroutines() {
    for (threadIdx.x = 0; threadIdx.x < MAX_THREADS; threadIdx.x++) {
        static ucontext_t context;
        getcontext(&context);
        context.uc_stack = {stacks[threadIdx.x], 0, STACK_BYTES};
        makecontext(&context, run_coroutine, 0);
        if (!_setjmp(scheduler)) setcontext(&context);
    }
}

static void run_block() {
    std::fill_n(is_running, blockDim.x, true);
    while (std::count(is_running, is_running + blockDim.x, true)) {
        for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++) {
            if (is_running[threadIdx.x] && !_setjmp(scheduler)) _longjmp(coroutines[threadIdx.x], 1);
        }
    }
}

struct Barrier {
    volatile unsigned arrival_count, generation;

    void wait(unsigned thread_count) {
        unsigned start = generation;
        arrival_count = (arrival_count + 1) % thread_count;
        if (!arrival_count) generation = generation + 1;
        while (generation == start) yield_thread();
    }
};
static Barrier block_barrier, warp_barriers[32];

static void __syncthreads() { block_barrier.wait(blockDim.x); }

// Every lane's value. Two buffers alternate, so that a lane may write the next before all have read this one.
template <class T>
static const T* gather_warp(const T& value) {
    static T buffers[32][2][32];
    unsigned warp = threadIdx.x / 32;
    T* values = buffers[warp][warp_barriers[warp].generation % 2];
    values[threadIdx.x % 32] = value;
    warp_barriers[warp].wait(32);
    return values;
}

template <class T>
static T __shfl_xor_sync(unsigned, T value, int mask) {
    return gather_warp(value)[threadIdx.x % 32 ^ mask];
}

static int __shfl_up_sync(unsigned, int value, int offset) {
    return gather_warp(value)[max((int)threadIdx.x % 32 - offset, 0)];
}

static unsigned __reduce_max_sync(unsigned, unsigned value) {
    const unsigned* values = gather_warp(value);
    return *std::max_element(values, values + 32);
}

static bool __any_sync(unsigned mask, bool value) { return __reduce_max_sync(mask, value); }

template <class To, class From>
static To cast_bits(From value) {
    To result;
    std::memcpy(&result, &value, sizeof(To));
    return result;
}

static unsigned __float_as_uint(float value) { return cast_bits<unsigned>(value); }
static float __uint_as_float(unsigned bits) { return cast_bits<float>(bits); }
static int __double2hiint(double value) { return cast_bits<long long>(value) >> 32; }
static double __longlong_as_double(long long bits) { return cast_bits<double>(bits); }
static float __fdividef(float a, float b) { return a / b; }
static void atomicAdd(int* address, int value) { *address += value; }

static float convert_half(unsigned short bits) {
    return cast_bits<float>((bits & 0x8000u) << 16 | (bits & 0x7fffu) << 13) * 0x1p112f;
}

// The mma instructions. Lane 4g + t holds a part of rows g and g + 8, and of column g.
template <class Real>
struct Fragments {
    Real upper[4], lower[4], column[4];

    void multiply(Real* upper_sums, Real* lower_sums) const {
        const Fragments* lanes = gather_warp(*this);
        int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
        for (int c = 0; c < 2; c++) {
            for (int k = 0; k < 16; k++) {
                Real z = lanes[4 * (2 * t + c) + k / 4].column[k % 4];
                upper_sums[c] += lanes[4 * g + k / 4].upper[k % 4] * z;
                lower_sums[c] += lanes[4 * g + k / 4].lower[k % 4] * z;
            }
        }
    }
};

template <class Vector>
static void multiply_halves(float* upper_sums, float* lower_sums, const Vector& upper, const Vector& lower,
                            const Vector& column, int row_part, int column_part) {
    Fragments<float> own;
    for (int k = 0; k < 4; k++) {
        own.upper[k] = convert_half(upper.words[row_part + k / 2] >> k % 2 * 16);
        own.lower[k] = convert_half(lower.words[row_part + k / 2] >> k % 2 * 16);
        own.column[k] = convert_half(column.words[column_part + k / 2] >> k % 2 * 16);
    }
    own.multiply(upper_sums, lower_sums);
}

template <class Vector>
static void multiply_tile(double* upper_sums, double* lower_sums, const Vector& upper, const Vector& lower,
                          const Vector& column) {
    Fragments<double>{{upper.values[0], upper.values[1]},
                      {lower.values[0], lower.values[1]},
                      {column.values[0], column.values[1]}}
        .multiply(upper_sums, lower_sums);
}

// NumPy's character code for a parameter, in upper case for a pointer to it.
template <class T>
static char get_type_code() {
    if constexpr (std::is_pointer_v<T>)
        return std::toupper(get_type_code<std::remove_cv_t<std::remove_pointer_t<T>>>());
    else if constexpr (std::is_union_v<T>) return get_type_code<REAL>();
    else if constexpr (std::is_floating_point_v<T>) return sizeof(T) == 4 ? 'f' : 'd';
    else return sizeof(T) == 1 ? '?' : sizeof(T) == 4 ? 'i' : 'l';
}

template <class... Parameters, size_t... positions>
static void call_kernel(void (*kernel)(Parameters...), void** arguments, std::index_sequence<positions...>) {
    kernel(*(Parameters*)arguments[positions]...);
}

// Returns false, and runs nothing, if `type_codes` does not match the kernel's parameters.
template <class... Parameters>
static bool launch_kernel(void (*kernel)(Parameters...), const unsigned* sizes, void** arguments,
                          const char* type_codes) {
    const char expected[] = {get_type_code<Parameters>()..., 0};
    if (std::strcmp(expected, type_codes)) return false;
    static bool has_started = (start_coroutines(), true);
    gridDim = {sizes[0], sizes[1]};
    blockDim = {sizes[2], 1};
    kernel_body = [&] { call_kernel(kernel, arguments, std::index_sequence_for<Parameters...>()); };
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++) {
        for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) run_block();
    }
    return true;
}

#define EXPORT_KERNEL(name)                                                                          \
    extern "C" bool launch_##name(const unsigned* sizes, void** arguments, const char* type_codes) { \
        return launch_kernel(name, sizes, arguments, type_codes);                                    \
    }
