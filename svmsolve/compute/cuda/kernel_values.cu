// Kernel values K(row, column) between two sets of feature vectors. matrix.py launches these kernels.
//
// Macros: REAL is float or double. KERNEL_KIND is a kind of tile_loops.py. USE_TENSOR_CORES is 0 or 1.
//
// A thread block computes 128 x 128 values, and each of its 8 warps 64 x 32. Within a warp, thread
// (lane / 4, lane % 4) = (g, t) holds rows g + 8i and columns 8j + 2t + {0, 1}. That is the accumulator
// layout of the mma instructions, and the scalar code uses it too. Features are read through the L1 cache, 16
// bytes at a time. With tensor cores and REAL = float, those 16 bytes are four features as float16: first
// their high parts and then their low parts. Three products of the parts give 22 bits of precision.

typedef REAL real;

enum { LINEAR, POLYNOMIAL, SIGMOID, RBF, LAPLACIAN };

constexpr int TILE_SIZE = 128;
constexpr int THREAD_COUNT = 256;
constexpr int VECTOR_SIZE = 16 / sizeof(real);
constexpr bool IS_SPLIT = USE_TENSOR_CORES && sizeof(real) == 4;
constexpr unsigned ALL_LANES = ~0u;

union __align__(16) Vector {
    real values[VECTOR_SIZE];
    unsigned words[4];
};

struct Operand {
    const Vector* __restrict__ features;
    const real* __restrict__ norms;  // gamma |x|^2, for RBF
    const int* __restrict__ index;
    int count;

    // A position past the end repeats the last row.
    __device__ int get_row(int position) const { return index[min(position, count - 1)]; }
};

struct Formula {
    real gamma;  // for RBF and Laplacian, the exponent is to base 2
    real coef0;
    int degree;
    real max_norm;  // |x|^2 + |z|^2 - 2 x.z cancels if both norms exceed this
    int width;      // vectors in a row; a multiple of 4
};

__device__ __forceinline__ int get_first_row() { return threadIdx.x / 128 * 64; }
__device__ __forceinline__ int get_first_column() { return threadIdx.x / 32 % 4 * 32; }
__device__ __forceinline__ int get_row_offset(int i) { return threadIdx.x % 32 / 4 + 8 * i; }
__device__ __forceinline__ int get_column_offset(int j) { return threadIdx.x % 4 * 2 + j / 2 * 8 + j % 2; }

#ifdef __CUDA_ARCH__
__device__ __forceinline__ float convert_half(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// One 16 x 8 tile. `upper` and `lower` are its rows g and g + 8; a part is 0 for high and 2 for low.
__device__ __forceinline__ void multiply_halves(float* upper_sums, float* lower_sums, const Vector& upper,
                                                const Vector& lower, const Vector& column, int row_part,
                                                int column_part) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(upper_sums[0]), "+f"(upper_sums[1]), "+f"(lower_sums[0]), "+f"(lower_sums[1])
        : "r"(upper.words[row_part]), "r"(lower.words[row_part]), "r"(upper.words[row_part + 1]),
          "r"(lower.words[row_part + 1]), "r"(column.words[column_part]), "r"(column.words[column_part + 1]));
}

__device__ __forceinline__ void multiply_tile(double* upper_sums, double* lower_sums, const Vector& upper,
                                              const Vector& lower, const Vector& column) {
    asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+d"(upper_sums[0]), "+d"(upper_sums[1]), "+d"(lower_sums[0]), "+d"(lower_sums[1])
        : "d"((double)upper.values[0]), "d"((double)lower.values[0]), "d"((double)upper.values[1]),
          "d"((double)lower.values[1]), "d"((double)column.values[0]), "d"((double)column.values[1]));
}
#endif

__device__ __forceinline__ void multiply_tile(float* upper_sums, float* lower_sums, const Vector& upper,
                                              const Vector& lower, const Vector& column) {
    multiply_halves(upper_sums, lower_sums, upper, lower, column, 2, 0);
    multiply_halves(upper_sums, lower_sums, upper, lower, column, 0, 2);
    multiply_halves(upper_sums, lower_sums, upper, lower, column, 0, 0);
}

__device__ __forceinline__ Vector load_vector(const Operand& operand, int row, int width, int k) {
    return operand.features[(size_t)row * width + k];
}

__device__ __forceinline__ Vector join_parts(Vector stored) {
    if (!IS_SPLIT) return stored;
    Vector joined;
#pragma unroll
    for (int k = 0; k < VECTOR_SIZE; k++) {
        int shift = k % 2 * 16;
        joined.values[k] =
            convert_half(stored.words[k / 2] >> shift) + convert_half(stored.words[2 + k / 2] >> shift);
    }
    return joined;
}

// Sums x.z, or with IS_DISTANCE the kernel's distance, without tensor cores.
template <bool IS_DISTANCE>
__device__ __forceinline__ void sum_features(real (&sums)[8][8], const Operand& rows, const int (&row_ids)[8],
                                             const Operand& columns, const int (&column_ids)[8], int width) {
    for (int k = 0; k < width; k++) {
        Vector z[8];
#pragma unroll
        for (int j = 0; j < 8; j++) z[j] = join_parts(load_vector(columns, column_ids[j], width, k));
#pragma unroll
        for (int i = 0; i < 8; i++) {
            Vector x = join_parts(load_vector(rows, row_ids[i], width, k));
#pragma unroll
            for (int j = 0; j < 8; j++) {
#pragma unroll
                for (int e = 0; e < VECTOR_SIZE; e++) {
                    real difference = x.values[e] - z[j].values[e];
                    if (!IS_DISTANCE) sums[i][j] += x.values[e] * z[j].values[e];
                    else sums[i][j] += KERNEL_KIND == LAPLACIAN ? fabs(difference) : difference * difference;
                }
            }
        }
    }
}

// Sums x.z on tensor cores. The order of the features does not matter, so thread t supplies vector k + t.
__device__ __forceinline__ void multiply_features(real (&sums)[8][8], const Operand& rows,
                                                  const int (&row_ids)[8], const Operand& columns,
                                                  int first_column, int width) {
#if USE_TENSOR_CORES
    int column_ids[4];
#pragma unroll
    for (int j = 0; j < 4; j++) column_ids[j] = columns.get_row(first_column + get_row_offset(j));
    for (int k = threadIdx.x % 4; k < width; k += 4) {
        Vector z[4];
#pragma unroll
        for (int j = 0; j < 4; j++) z[j] = load_vector(columns, column_ids[j], width, k);
#pragma unroll
        for (int i = 0; i < 8; i += 2) {
            Vector upper = load_vector(rows, row_ids[i], width, k);
            Vector lower = load_vector(rows, row_ids[i + 1], width, k);
#pragma unroll
            for (int j = 0; j < 4; j++)
                multiply_tile(&sums[i][2 * j], &sums[i + 1][2 * j], upper, lower, z[j]);
        }
    }
#endif
}

__device__ __forceinline__ real raise_to_power(real base, int degree) {
    real power = 1;
    for (; degree; degree /= 2, base *= base) power *= degree % 2 ? base : 1;
    return power;
}

// This thread's 8 x 8 values of the warp's tile.
__device__ __forceinline__ void compute_values(real (&values)[8][8], const Operand& rows,
                                               const int (&row_ids)[8], const Operand& columns,
                                               int first_column, const Formula& formula) {
    int column_ids[8];
    real row_norms[8], column_norms[8];
    bool has_large_row = false, has_large_column = false;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        column_ids[i] = columns.get_row(first_column + get_column_offset(i));
        row_norms[i] = rows.norms[row_ids[i]];
        column_norms[i] = columns.norms[column_ids[i]];
        has_large_row |= row_norms[i] > formula.max_norm;
        has_large_column |= column_norms[i] > formula.max_norm;
#pragma unroll
        for (int j = 0; j < 8; j++) values[i][j] = 0;
    }
    bool is_distance = KERNEL_KIND == LAPLACIAN;
    if (KERNEL_KIND == RBF)
        is_distance = __any_sync(ALL_LANES, has_large_row) && __any_sync(ALL_LANES, has_large_column);
    if (is_distance) {
        sum_features<true>(values, rows, row_ids, columns, column_ids, formula.width);
#pragma unroll
        for (int i = 0; i < 8; i++) row_norms[i] = column_norms[i] = 0;
    } else if (USE_TENSOR_CORES) {
        multiply_features(values, rows, row_ids, columns, first_column, formula.width);
    } else {
        sum_features<false>(values, rows, row_ids, columns, column_ids, formula.width);
    }
    real slope = is_distance ? -formula.gamma : 2 * formula.gamma;
#pragma unroll
    for (int i = 0; i < 8; i++) {
#pragma unroll
        for (int j = 0; j < 8; j++) {
            real& value = values[i][j];
            if (KERNEL_KIND == POLYNOMIAL)
                value = raise_to_power(formula.gamma * value + formula.coef0, formula.degree);
            else if (KERNEL_KIND == SIGMOID) value = tanh(formula.gamma * value + formula.coef0);
            else value = exp2(slope * value - row_norms[i] - column_norms[j]);
        }
    }
}

// blocks[z][r][c] = K(row_index[z][r], column_index[z][c]). The grid is (tiles of one block, blocks).
extern "C" __global__ void __launch_bounds__(THREAD_COUNT)
    compute_blocks(const Vector* row_features, const real* row_norms, const Vector* column_features,
                   const real* column_norms, double gamma, double coef0, long long degree, double max_norm,
                   long long width, const int* row_index, long long row_count, const int* column_index,
                   long long column_count, real* blocks) {
    Formula formula{(real)gamma, (real)coef0, (int)degree, (real)max_norm, (int)width};
    Operand rows{row_features, row_norms, row_index + blockIdx.y * row_count, (int)row_count};
    Operand columns{column_features, column_norms, column_index + blockIdx.y * column_count,
                    (int)column_count};
    int column_tile_count = (columns.count + TILE_SIZE - 1) / TILE_SIZE;
    int first_row = blockIdx.x / column_tile_count * TILE_SIZE + get_first_row();
    int first_column = blockIdx.x % column_tile_count * TILE_SIZE + get_first_column();
    if (first_row >= rows.count || first_column >= columns.count) return;
    int row_ids[8];
#pragma unroll
    for (int i = 0; i < 8; i++) row_ids[i] = rows.get_row(first_row + get_row_offset(i));
    real values[8][8];
    compute_values(values, rows, row_ids, columns, first_column, formula);
    real* block = blocks + blockIdx.y * row_count * column_count;
#pragma unroll
    for (int i = 0; i < 8; i++) {
#pragma unroll
        for (int j = 0; j < 8; j++) {
            int row = first_row + get_row_offset(i), column = first_column + get_column_offset(j);
            if (row < rows.count && column < columns.count) block[row * column_count + column] = values[i][j];
        }
    }
}

// products[g][r] = sum over c < column_counts[g] of K(row_index[r], column_index[g][c]) coef[g][c].
// The values are never stored. The grid is row tiles x groups, in one dimension.
extern "C" __global__ void __launch_bounds__(THREAD_COUNT, 1)
    compute_products(const Vector* row_features, const real* row_norms, const Vector* column_features,
                     const real* column_norms, double gamma, double coef0, long long degree, double max_norm,
                     long long width, const int* row_index, long long row_count, const int* column_index,
                     const real* coef, const int* column_counts, long long group_count, long long group_size,
                     real* products) {
    __shared__ real warp_sums[4][TILE_SIZE];
    int group = blockIdx.x % group_count, tile_start = blockIdx.x / group_count * TILE_SIZE;
    Formula formula{(real)gamma, (real)coef0, (int)degree, (real)max_norm, (int)width};
    Operand rows{row_features, row_norms, row_index, (int)row_count};
    Operand columns{column_features, column_norms, column_index + group * group_size, column_counts[group]};
    coef += group * group_size;
    int row_ids[8];
    real sums[8];
#pragma unroll
    for (int i = 0; i < 8; i++) {
        row_ids[i] = rows.get_row(tile_start + get_first_row() + get_row_offset(i));
        sums[i] = 0;
    }
    for (int first_column = get_first_column(); first_column < columns.count; first_column += TILE_SIZE) {
        real values[8][8];
        compute_values(values, rows, row_ids, columns, first_column, formula);
#pragma unroll
        for (int j = 0; j < 8; j++) {
            int column = first_column + get_column_offset(j);
            real factor = column < columns.count ? coef[column] : 0;
#pragma unroll
            for (int i = 0; i < 8; i++) sums[i] += factor * values[i][j];
        }
    }
#pragma unroll
    for (int i = 0; i < 8; i++) {
        sums[i] += __shfl_xor_sync(ALL_LANES, sums[i], 1);
        sums[i] += __shfl_xor_sync(ALL_LANES, sums[i], 2);
        if (threadIdx.x % 4 == 0)
            warp_sums[get_first_column() / 32][get_first_row() + get_row_offset(i)] = sums[i];
    }
    __syncthreads();
    int r = threadIdx.x;
    if (r < TILE_SIZE && tile_start + r < rows.count) {
        products[group * row_count + tile_start + r] =
            warp_sums[0][r] + warp_sums[1][r] + warp_sums[2][r] + warp_sums[3][r];
    }
}
