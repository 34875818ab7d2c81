// Working-set selection, pair steps and the gradient update. working_sets.py launches these kernels.
// The costs and the violation are those of certificate/kkt.py, and the steps those of pair_steps.py.
//
// Macros: REAL is float or double, the type of the kernel values. HAS_WARP_REDUCE is 0 or 1.

typedef REAL real;

constexpr int SET_SIZE = 1024;
constexpr int SET_CAPACITY =
    SET_SIZE - 1;  // the last slot is the dummy row of a problem without an intercept
constexpr int REPORT_WIDTH = 10;
constexpr unsigned ALL_LANES = ~0u;

// The rows of the `state` array. PROPOSED is beta after a full step, and equals BETA between iterations.
enum { LOW, HIGH, RIDGE, BETA, GRADIENT, PROPOSED };

__device__ __forceinline__ double get_infinity() { return __longlong_as_double(0x7ff0000000000000LL); }

__device__ __forceinline__ double get_rise_cost(double beta, double high, double epsilon) {
    return beta < high ? (beta >= 0 ? epsilon : -epsilon) : get_infinity();
}

__device__ __forceinline__ double get_fall_cost(double beta, double low, double epsilon) {
    return beta > low ? (beta <= 0 ? epsilon : -epsilon) : get_infinity();
}

// `has_corner` says that beta = 0 is a breakpoint: of the epsilon term, or between the sides of a nu problem.
__device__ __forceinline__ bool is_free(double beta, double low, double high, bool has_corner) {
    return beta > low && beta < high && (beta != 0 || !has_corner);
}

// The sum of `value` over the preceding threads of the block. `total` gets the sum over all threads.
__device__ int scan_block(int value, int& total) {
    __shared__ int warp_totals[32];
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32, sum = value;
    for (int offset = 1; offset < 32; offset *= 2) {
        int other = __shfl_up_sync(ALL_LANES, sum, offset);
        if (lane >= offset) sum += other;
    }
    __syncthreads();
    if (lane == 31) warp_totals[warp] = sum;
    __syncthreads();
    total = 0;
    for (int other = 0; other < blockDim.x / 32; other++) {
        if (other < warp) sum += warp_totals[other];
        total += warp_totals[other];
    }
    return sum - value;
}

// Writes the block's maximum or sum of `value` to `result`, in an order that is the same in every run.
__device__ void reduce_block(double value, bool is_maximum, double* result) {
    __shared__ double warp_results[32];
    for (int offset = 16; offset; offset /= 2) {
        double other = __shfl_xor_sync(ALL_LANES, value, offset);
        value = is_maximum ? fmax(value, other) : value + other;
    }
    __syncthreads();
    if (threadIdx.x % 32 == 0) warp_results[threadIdx.x / 32] = value;
    __syncthreads();
    if (threadIdx.x) return;
    for (int warp = 1; warp < blockDim.x / 32; warp++) {
        value = is_maximum ? fmax(value, warp_results[warp]) : value + warp_results[warp];
    }
    *result = value;
}

// Working-set selection. A key holds a row's rank (0 is the most urgent) and these flags.

constexpr int RANK_COUNT = 1024;
constexpr int IS_FALLING = 1 << 10, IS_NEGATIVE = 1 << 11, IS_FREE = 1 << 12, IS_SELECTED = 1 << 13;
constexpr int RANKS_PER_OCTAVE = 12;
constexpr int DIRECTION_QUOTA = 64, FREE_QUOTA = 384;  // rows of each kind that a working set is sure to get
constexpr unsigned LARGE_PRIME = 2654435761u;

__device__ __forceinline__ float draw_uniform(unsigned row, unsigned seed) {
    unsigned bits = (row + seed) * LARGE_PRIME;
    bits = (bits ^ bits >> 15) * 2246822519u;
    return ((bits ^ bits >> 13) * 3266489917u >> 8) / 16777216.0f;
}

// One cluster: the slots from `start` to `stop` of a rotated copy of `order`.
struct Cluster {
    const int* order;
    int row_count, start, stop;
    unsigned seed;

    __device__ int get_position(int slot) const {
        return gridDim.x == 1 ? slot : order[(slot + seed) % row_count];
    }
};

// Appends to `members` the `quota` most urgent rows with (key & mask) == flags. Returns their number.
__device__ int select_rows(const Cluster& cluster, int* keys, int mask, int flags, int quota, int* members) {
    __shared__ int histogram[RANK_COUNT], last_rank, last_rank_quota;
    mask |= IS_SELECTED;
    __syncthreads();
    histogram[threadIdx.x] = 0;
    if (!threadIdx.x) last_rank = RANK_COUNT, last_rank_quota = 0;
    __syncthreads();
    for (int slot = cluster.start + threadIdx.x; slot < cluster.stop; slot += blockDim.x) {
        if ((keys[slot] & mask) == flags) atomicAdd(&histogram[keys[slot] % RANK_COUNT], 1);
    }
    __syncthreads();
    int total, preceding = scan_block(histogram[threadIdx.x], total);
    if (preceding <= quota && quota < preceding + histogram[threadIdx.x]) {
        last_rank = threadIdx.x;
        last_rank_quota = quota - preceding;
    }
    __syncthreads();
    int count = 0, tie_count = 0;
    for (int slot = cluster.start + threadIdx.x; slot < cluster.stop; slot += blockDim.x) {
        int key = keys[slot];
        count += (key & mask) == flags && key % RANK_COUNT < last_rank;
        tie_count += (key & mask) == flags && key % RANK_COUNT == last_rank;
    }
    int preceding_ties = scan_block(tie_count, total);
    tie_count = max(0, min(tie_count, last_rank_quota - preceding_ties));
    count += tie_count;
    members += scan_block(count, total);
    for (int slot = cluster.start + threadIdx.x; count; slot += blockDim.x) {
        int key = keys[slot], rank = key % RANK_COUNT;
        if ((key & mask) != flags || rank > last_rank || (rank == last_rank && tie_count-- <= 0)) continue;
        keys[slot] = key | IS_SELECTED;
        *members++ = cluster.get_position(slot);
        count--;
    }
    return total;
}

// Each thread block selects one working set from its own cluster. `members` gets positions in the active set,
// padded with -1, and `member_rows` their rows in the data.
extern "C" __global__ void __launch_bounds__(SET_SIZE)
    select_working_sets(const double* state, long long row_count, double b, double epsilon,
                        bool has_two_sides, const int* row_ids, const int* order, long long seed,
                        double max_violation, double noise_threshold, int* keys, int* members,
                        int* member_rows) {
    int start = row_count * blockIdx.x / gridDim.x, stop = row_count * (blockIdx.x + 1) / gridDim.x;
    Cluster cluster{order, (int)row_count, start, stop, (unsigned)seed};
    for (int slot = start + threadIdx.x; slot < stop; slot += blockDim.x) {
        int position = cluster.get_position(slot);
        const double* row = state + position;
        double beta = row[BETA * row_count], low = row[LOW * row_count], high = row[HIGH * row_count];
        double gradient = row[GRADIENT * row_count] - b;
        double rising = gradient - get_rise_cost(beta, high, epsilon);
        double falling = -gradient - get_fall_cost(beta, low, epsilon);
        double violation = fmax(rising, falling);
        // Large violations are alike, and a random spread of them gains more than the largest do.
        if (violation > 0 && max_violation > noise_threshold) {
            violation = fmin(violation, noise_threshold) * draw_uniform(position, seed);
        }
        float octaves = log2f((float)(fabs(violation) / max_violation));
        int size = fminf(fmaxf(RANKS_PER_OCTAVE * (octaves + 32), 0.0f), RANK_COUNT / 2 - 1);
        int key = violation >= 0 ? RANK_COUNT / 2 - 1 - size : RANK_COUNT / 2 + size;
        if (falling > rising) key |= IS_FALLING;
        if (falling > rising ? beta <= 0 : beta < 0) key |= IS_NEGATIVE;
        if (is_free(beta, low, high, has_two_sides || epsilon != 0)) key |= IS_FREE;
        keys[slot] = low < high ? key : IS_SELECTED;
    }
    members += blockIdx.x * SET_SIZE;
    // A pair step needs a row for each direction, on one side of 0. Free rows can move in both.
    int count = 0;
    for (int flags = 0; flags <= (IS_FALLING | IS_NEGATIVE); flags += IS_FALLING) {
        count +=
            select_rows(cluster, keys, IS_FALLING | IS_NEGATIVE, flags, DIRECTION_QUOTA, members + count);
    }
    count += select_rows(cluster, keys, IS_FREE, IS_FREE, FREE_QUOTA, members + count);
    count += select_rows(cluster, keys, 0, 0, SET_CAPACITY - count, members + count);
    __syncthreads();
    if (threadIdx.x >= count) members[threadIdx.x] = -1;
    member_rows[blockIdx.x * SET_SIZE + threadIdx.x] = row_ids[max(members[threadIdx.x], 0)];
}

// Pair steps. Each thread owns 4 consecutive rows of the working set.

constexpr int STEP_THREADS = SET_SIZE / 4;
constexpr int STEP_WARPS = STEP_THREADS / 32;
constexpr int STEPS_PER_SIDE = 32;
constexpr real MIN_RELATIVE_CURVATURE = 1e-12, MIN_CURVATURE = 1e-25;

struct __align__(16) Quad {
    real values[4];
};

// The leading 32 bits, which order as the value does if it is not negative.
__device__ __forceinline__ unsigned get_bits(float value) { return __float_as_uint(value); }
__device__ __forceinline__ unsigned get_bits(double value) { return __double2hiint(value); }
__device__ __forceinline__ real get_value(unsigned bits) {
    return sizeof(real) == 4 ? __uint_as_float(bits) : __longlong_as_double((long long)bits << 32);
}
__device__ __forceinline__ float divide(float a, float b) { return __fdividef(a, b); }
__device__ __forceinline__ double divide(double a, double b) { return a / b; }

// An integer that orders as the score does, and ends in the row's index.
__device__ __forceinline__ unsigned pack_score(real score, int index) {
    unsigned bits = get_bits(score);
    return ((bits >> 31 ? ~bits : bits | 0x80000000u) & ~(SET_SIZE - 1)) | index;
}

// Writes each warp's maximum to `warp_maxima`. After a barrier, `get_maximum` gives the block's.
__device__ __forceinline__ void publish_maximum(unsigned value, unsigned* warp_maxima) {
#if HAS_WARP_REDUCE
    value = __reduce_max_sync(ALL_LANES, value);
#else
    for (int offset = 16; offset; offset /= 2) value = max(value, __shfl_xor_sync(ALL_LANES, value, offset));
#endif
    if (threadIdx.x % 32 == 0) warp_maxima[threadIdx.x / 32] = value;
}

__device__ __forceinline__ unsigned get_maximum(const unsigned* warp_maxima) {
    unsigned maximum = 0;
#pragma unroll
    for (int warp = 0; warp < STEP_WARPS; warp++) maximum = max(maximum, warp_maxima[warp]);
    return maximum;
}

// Each thread block runs SMO on one working set, and writes the result to state[PROPOSED].
// The `moved_` arrays list the rows that changed. A row of `report` gets the slope of the dual along the
// change, the ridge's part of its curvature, the number of steps, and the number of rows that changed.
extern "C" __global__ void __launch_bounds__(STEP_THREADS)
    take_pair_steps(double* state, long long row_count, double b, double epsilon, bool has_two_sides,
                    bool has_intercept, real* blocks, const int* members, const int* member_rows,
                    double tolerance, double reduction, long long max_steps, int* owners,
                    int* moved_positions, int* moved_rows, real* moved_changes, int* moved_counts,
                    double* report) {
    __shared__ double betas[SET_SIZE], lows[SET_SIZE], highs[SET_SIZE];
    __shared__ __align__(16) real risings[SET_SIZE], lengths[SET_SIZE];
    __shared__ __align__(16) unsigned first_keys[STEP_WARPS], second_keys[STEP_WARPS], violations[STEP_WARPS];
    real gradients[4], diagonals[4], rise_costs[4], fall_costs[4];
    const int first = 4 * threadIdx.x, offset = blockIdx.x * SET_SIZE;
    const bool has_corner = has_two_sides || epsilon != 0;
    real* K = blocks + (size_t)offset * SET_SIZE;
    int side = has_two_sides;  // of a nu problem, on which steps are taken: 1 or -1. Otherwise 0

    auto update_costs = [&](int e) {
        int t = first + e;
        double beta = betas[t], own_epsilon = t < SET_CAPACITY ? epsilon : 0;
        rise_costs[e] =
            side == (beta >= 0 ? -1 : 1) ? get_infinity() : get_rise_cost(beta, highs[t], own_epsilon);
        fall_costs[e] =
            side == (beta > 0 ? -1 : 1) ? get_infinity() : get_fall_cost(beta, lows[t], own_epsilon);
    };

#pragma unroll
    for (int e = 0; e < 4; e++) {
        int t = first + e, position = members[offset + t];
        const double* row = state + position;
        // Without an intercept, a row may pair with a dummy that has no bounds, no gradient and no effect.
        double bound = t == SET_CAPACITY && !has_intercept ? get_infinity() : 0;
        betas[t] = position < 0 ? 0 : row[BETA * row_count];
        lows[t] = position < 0 ? -bound : row[LOW * row_count];
        highs[t] = position < 0 ? bound : row[HIGH * row_count];
        gradients[e] = position < 0 ? 0 : row[GRADIENT * row_count] - b;
        K[t * SET_SIZE + SET_CAPACITY] = K[SET_CAPACITY * SET_SIZE + t] = 0;
        if (position >= 0) K[t * SET_SIZE + t] += row[RIDGE * row_count];
        diagonals[e] = K[t * SET_SIZE + t];
        update_costs(e);
    }

    unsigned tolerance_bits = get_bits((real)tolerance);
    int step_count = 0, side_step_count = 0, idle_side_count = 0;
    while (step_count < max_steps) {
        unsigned key = 0;
#pragma unroll
        for (int e = 0; e < 4; e++) {
            real rising = risings[first + e] = gradients[e] - rise_costs[e];
            key = max(key, pack_score(rising, first + e));
        }
        publish_maximum(key, first_keys);
        __syncthreads();

        int i = get_maximum(first_keys) % SET_SIZE;
        Quad row_i = ((const Quad*)(K + i * SET_SIZE))[threadIdx.x];
        real diagonal = K[i * SET_SIZE + i], rising = risings[i], violation = 0;
        real min_curvature = MIN_RELATIVE_CURVATURE * fabs(diagonal) + MIN_CURVATURE;
        double beta_i = betas[i], top = has_corner && beta_i < 0 && i < SET_CAPACITY ? 0 : highs[i];
        key = 0;
#pragma unroll
        for (int e = 0; e < 4; e++) {
            real slope = rising - (gradients[e] + fall_costs[e]);
            real curvature = fmax(diagonal + diagonals[e] - 2 * row_i.values[e], min_curvature);
            real length = lengths[first + e] = divide(slope, curvature);
            key = max(key, slope > 0 ? pack_score(slope * length, first + e) : 0u);
            violation = slope > violation ? slope : violation;
        }
        publish_maximum(key, second_keys);
        publish_maximum(get_bits(violation), violations);
        __syncthreads();

        if (!step_count)
            tolerance_bits =
                max(tolerance_bits, get_bits((real)reduction * get_value(get_maximum(violations))));
        bool is_idle = get_maximum(violations) <= tolerance_bits;
        if (!is_idle) {
            int j = get_maximum(second_keys) % SET_SIZE;
            Quad row_j = ((const Quad*)(K + j * SET_SIZE))[threadIdx.x];
            double beta_j = betas[j], bottom = has_corner && beta_j > 0 && j < SET_CAPACITY ? 0 : lows[j];
            double length = fmin((double)lengths[j], fmin(top - beta_i, beta_j - bottom));
            __syncthreads();  // every thread has read betas[j]
#pragma unroll
            for (int e = 0; e < 4; e++) {
                if (first + e == i) betas[i] = length == top - beta_i ? top : beta_i + length;
                if (first + e == j) betas[j] = length == beta_j - bottom ? bottom : beta_j - length;
                if (first + e == i || first + e == j) update_costs(e);
            }
#pragma unroll
            for (int e = 0; e < 4; e++) gradients[e] -= (real)length * (row_i.values[e] - row_j.values[e]);
            step_count++;
        }
        idle_side_count = is_idle ? idle_side_count + 1 : 0;
        if (idle_side_count > has_two_sides) break;
        if (has_two_sides && (is_idle || ++side_step_count == STEPS_PER_SIDE)) {
            side = -side;
            side_step_count = 0;
#pragma unroll
            for (int e = 0; e < 4; e++) update_costs(e);
        }
    }

    int moved_count = 0, total;
    for (int t = first; t < first + 4; t++) {
        int position = members[offset + t];
        moved_count += position >= 0 && betas[t] != state[BETA * row_count + position];
        moved_positions[offset + t] = 0;
        moved_changes[offset + t] = 0;
    }
    int slot = offset + scan_block(moved_count, total);
    double slope = 0, ridge_curvature = 0;
    for (int t = first; t < first + 4; t++) {
        int position = members[offset + t];
        double* row = state + position;
        if (position < 0 || betas[t] == row[BETA * row_count]) continue;
        double change = betas[t] - row[BETA * row_count];
        slope += (row[GRADIENT * row_count] - b) * change -
                 epsilon * (fabs(betas[t]) - fabs(row[BETA * row_count]));
        ridge_curvature += row[RIDGE * row_count] * change * change;
        row[PROPOSED * row_count] = betas[t];
        owners[position] = blockIdx.x;
        moved_positions[slot] = position;
        moved_rows[slot] = member_rows[offset + t];
        moved_changes[slot++] = change;
    }
    report += blockIdx.x * REPORT_WIDTH;
    reduce_block(slope, false, report);
    reduce_block(ridge_curvature, false, report + 1);
    if (threadIdx.x) return;
    report[2] = step_count;
    report[3] = moved_counts[blockIdx.x] = total;
}

// The columns of the report of apply_steps. The first two kinds have one for each side, and only a nu problem
// uses the second. Violations are at the previous b and epsilon.
enum {
    RISING = 0,                 // the largest gain of rising
    FALLING = 2,                // minus the least loss of falling
    UNTRUNCATED_VIOLATION = 4,  // the largest, without the rows that a step length under 1 kept from a bound
    FREE_SUM = 5,               // of the free rows' multipliers, for each side
    FREE_COUNT = 7,             // for each side
    MOVING_COUNT = 9,
};

// Moves each working set by its step length, and updates every gradient from `products`, sets by rows.
// Each thread block then writes a row of `report`.
extern "C" __global__ void __launch_bounds__(SET_SIZE)
    apply_steps(double* state, long long row_count, double b, double epsilon, bool has_two_sides,
                const int* owners, const real* products, const double* step_lengths, long long set_count,
                double* report) {
    double results[REPORT_WIDTH] = {-get_infinity(), -get_infinity(), -get_infinity(), -get_infinity()};
    for (int position = blockIdx.x * blockDim.x + threadIdx.x; position < row_count;
         position += gridDim.x * blockDim.x) {
        double* row = state + position;
        double beta = row[BETA * row_count], proposed = row[PROPOSED * row_count];
        double low = row[LOW * row_count], high = row[HIGH * row_count];
        real product = 0;
        for (int set = 0; set < set_count; set++)
            product += (real)step_lengths[set] * products[set * row_count + position];
        double gradient = row[GRADIENT * row_count] - product;
        bool has_corner = has_two_sides || epsilon != 0, is_truncated = false;
        if (proposed != beta) {
            double length = step_lengths[owners[position]], change = length * (proposed - beta);
            gradient -= row[RIDGE * row_count] * change;
            beta = length == 1 ? proposed : fmin(fmax(beta + change, low), high);
            is_truncated = length < 1 && !is_free(proposed, low, high, has_corner);
            row[BETA * row_count] = row[PROPOSED * row_count] = beta;
        }
        row[GRADIENT * row_count] = gradient;

        double violation = fmax(gradient - b - get_rise_cost(beta, high, epsilon),
                                b - gradient - get_fall_cost(beta, low, epsilon));
        if (!is_truncated) results[UNTRUNCATED_VIOLATION] = fmax(results[UNTRUNCATED_VIOLATION], violation);
        results[MOVING_COUNT] += violation >= 0;
        double rising = gradient - get_rise_cost(beta, high, has_two_sides ? 0 : epsilon);
        double falling = gradient + get_fall_cost(beta, low, has_two_sides ? 0 : epsilon);
#pragma unroll
        for (int side = 0; side < 2; side++) {
            if (side == (has_two_sides && beta <= 0))
                results[FALLING + side] = fmax(results[FALLING + side], -falling);
            if (side != (has_two_sides && beta < 0)) continue;
            results[RISING + side] = fmax(results[RISING + side], rising);
            if (!is_free(beta, low, high, has_corner)) continue;
            results[FREE_SUM + side] += rising;
            results[FREE_COUNT + side] += 1;
        }
    }
#pragma unroll
    for (int k = 0; k < REPORT_WIDTH; k++)
        reduce_block(results[k], k < FREE_SUM, report + blockIdx.x * REPORT_WIDTH + k);
}
