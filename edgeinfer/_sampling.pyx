# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False, cdivision=True
"""The sampler's passes over the vocabulary. `_sampling.pyi` documents the public functions.

Compilers may not reorder a float reduction, so maxima and sums use LANES independent accumulators per block.
Those loops, and the branch-free ones, vectorize with SSE2 and with NEON.
"""

cimport cython
from libc.float cimport FLT_MAX
from libc.math cimport INFINITY, M_LOG2E, fmax, fmin, log2
from libc.stdint cimport int32_t, uint32_t, uint64_t
from libc.string cimport memcpy, memmove, memset

import numpy as np

cdef enum:
    LANES = 4
    BLOCK = 128
    GATHER_WIDTH = 32  # the number of values that `gather_range` tests at once
    BINS = 1024


cdef inline uint32_t float_to_bits(float value) noexcept nogil:
    cdef uint32_t bits
    memcpy(&bits, &value, 4)
    return bits


cdef inline float bits_to_float(uint32_t bits) noexcept nogil:
    cdef float value
    memcpy(&value, &bits, 4)
    return value


cdef inline Py_ssize_t block_count(Py_ssize_t n) noexcept nogil:
    return (n + BLOCK - 1) // BLOCK


cdef inline Py_ssize_t block_length(Py_ssize_t block, Py_ssize_t n) noexcept nogil:
    return min(<Py_ssize_t>BLOCK, n - block * BLOCK)


# Reductions


cdef inline float max_of(float a, float b) noexcept nogil:
    return a if a > b else b


cdef inline float sum_of(float a, float b) noexcept nogil:
    return a + b


ctypedef float (*Combine)(float, float) noexcept nogil


cdef inline float reduce_four(const float* x, Py_ssize_t stride, Combine combine) noexcept nogil:
    return combine(combine(x[0], x[stride]), combine(x[2 * stride], x[3 * stride]))


cdef inline float reduce_block(const float* x, Py_ssize_t n, Combine combine) noexcept nogil:
    cdef float[LANES] columns
    cdef float result = x[0]
    cdef Py_ssize_t lane, i
    if n < BLOCK:
        for i in range(1, n):
            result = combine(result, x[i])
        return result
    for lane in range(LANES):
        result = reduce_four(x + lane, LANES, combine)
        for i in range(1, BLOCK // (4 * LANES)):
            result = combine(result, reduce_four(x + 4 * LANES * i + lane, LANES, combine))
        columns[lane] = result
    return reduce_four(columns, 1, combine)


cdef float find_block_maxima(const float* x, Py_ssize_t n, float* maxima) noexcept nogil:
    """Stores each block's maximum, so that later passes can skip most blocks. Returns the overall maximum."""
    cdef float maximum = -INFINITY
    cdef Py_ssize_t block
    for block in range(block_count(n)):
        maxima[block] = reduce_block(x + block * BLOCK, block_length(block, n), max_of)
        maximum = max_of(maximum, maxima[block])
    return maximum


# Top-k selection, with a min-heap of sort keys


cdef inline uint64_t make_sort_key(float value, Py_ssize_t index) noexcept nogil:
    """Returns an integer that sorts by value, and ranks the lower index higher among equal values."""
    cdef uint32_t bits = float_to_bits(value + <float>0)  # adding zero turns -0 into +0
    bits = ~bits if bits >> 31 else bits | 0x80000000U
    return <uint64_t>bits << 32 | ~<uint32_t>index


cdef inline uint32_t get_key_index(uint64_t key) noexcept nogil:
    return ~<uint32_t>key


cdef inline void replace_heap_min(uint64_t* heap, Py_ssize_t size, uint64_t key) noexcept nogil:
    cdef Py_ssize_t parent = 0, child = 1
    while child < size:
        if child + 1 < size:
            child += heap[child + 1] < heap[child]
        if key <= heap[child]:
            break
        heap[parent] = heap[child]
        parent = child
        child = 2 * child + 1
    heap[parent] = key


cdef inline void push_if_larger(uint64_t* heap, Py_ssize_t size, uint64_t key) noexcept nogil:
    if key > heap[0]:
        replace_heap_min(heap, size, key)


cdef float bound_kth_largest(const float* maxima, Py_ssize_t blocks, uint64_t* heap, Py_ssize_t k) noexcept nogil:
    """Returns a lower bound on the k-th largest element: the k-th largest block maximum."""
    cdef Py_ssize_t block
    if k > blocks:
        return -INFINITY
    memset(heap, 0, k * sizeof(uint64_t))
    for block in range(blocks):
        push_if_larger(heap, k, make_sort_key(maxima[block], block))
    return maxima[get_key_index(heap[0])]


# Unnormalized probabilities


cdef inline float fast_exp2(float x, float min_exponent) noexcept nogil:
    """Returns 2^x with an error of 3e-7 for min_exponent <= x <= 0, and zero for x < min_exponent."""
    cdef float rounding_constant = 12582912  # 1.5 * 2^23: adding it leaves the nearest integer in the low bits
    cdef float shifted = x + rounding_constant
    cdef float f = x - (shifted - rounding_constant)
    cdef float square = f * f
    cdef float series = (<float>1 + <float>0.693147 * f) + square * (
        (<float>0.24022242 + <float>0.05550734 * f) + square * (<float>0.009671513 + <float>0.0013264727 * f)
    )
    return bits_to_float((float_to_bits(series) + (float_to_bits(shifted) << 23)) & -<uint32_t>(x >= min_exponent))


cdef double exponentiate(float* x, Py_ssize_t n, float* maxima, float scale, float min_exponent) noexcept nogil:
    """Sets x = 2^(scale * (x - max x)), or zero where the exponent is below `min_exponent`. Returns the sum."""
    cdef float maximum = find_block_maxima(x, n, maxima)
    cdef double total = 0
    cdef float* values
    cdef Py_ssize_t block, length, i
    for block in range(block_count(n)):
        values = x + block * BLOCK
        length = block_length(block, n)
        if (maxima[block] - maximum) * scale < min_exponent:
            memset(values, 0, length * sizeof(float))
            continue
        for i in range(length):
            values[i] = fast_exp2((values[i] - maximum) * scale, min_exponent)
        total += reduce_block(values, length, sum_of)
    return total


cdef double zero_below(float* weights, Py_ssize_t n, float threshold) noexcept nogil:
    """Zeroes the weights below `threshold`. Returns the sum of the rest."""
    cdef double total = 0
    cdef float* values
    cdef Py_ssize_t block, length, i
    for block in range(block_count(n)):
        values = weights + block * BLOCK
        length = block_length(block, n)
        for i in range(length):
            values[i] = bits_to_float(float_to_bits(values[i]) & -<uint32_t>(values[i] >= threshold))
        total += reduce_block(values, length, sum_of)
    return total


cdef inline bint is_in_range(float value, float low, float high) noexcept nogil:
    return (value >= low) & (value <= high)


cdef Py_ssize_t gather_range(const float* x, Py_ssize_t n, float low, float high, float* out) noexcept nogil:
    """Copies the values in [low, high] to `out`, which may alias `x`. Returns their count."""
    cdef Py_ssize_t count = 0, start = 0, length, i
    cdef int32_t hit_count
    cdef float value
    while start < n:
        length = min(<Py_ssize_t>GATHER_WIDTH, n - start)
        hit_count = 0
        for i in range(length):
            hit_count += is_in_range(x[start + i], low, high)
        if hit_count == length:
            memmove(out + count, x + start, length * sizeof(float))
            count += length
        elif hit_count:
            for i in range(length):
                out[count] = value = x[start + i]
                count += is_in_range(value, low, high)
        start += GATHER_WIDTH
    return count


cdef float find_nucleus_threshold(
    const float* weights, Py_ssize_t n, double total, double top_p, float* scratch
) noexcept nogil:
    """Returns the smallest weight in the nucleus: the smallest set of top weights that sums to `top_p` of `total`.

    Positive floats sort like their bit patterns, so a histogram of mass by bit pattern finds the threshold's bin.
    Each round keeps only that bin, and three rounds narrow it to one value.
    """
    cdef double[BINS] mass
    cdef double target_mass = top_p * total
    # The weights below the initial `low` sum to less than the mass outside the nucleus, so none is inside it.
    cdef uint32_t low = float_to_bits(<float>fmin((total - target_mass) / n, 1))
    cdef uint32_t high = float_to_bits(1), shift, bin_index
    cdef Py_ssize_t i
    while low < high:
        n = gather_range(weights, n, bits_to_float(low), bits_to_float(high), scratch)
        weights = scratch
        shift = 0
        while (high - low) >> shift >= BINS:
            shift += 1
        bin_index = (high - low) >> shift
        memset(mass, 0, (bin_index + 1) * sizeof(double))
        for i in range(n):
            mass[(float_to_bits(scratch[i]) - low) >> shift] += scratch[i]
        while bin_index > 0 and mass[bin_index] < target_mass:
            target_mass -= mass[bin_index]
            bin_index -= 1
        low += bin_index << shift
        high = min(high, low + (1U << shift) - 1)
    return bits_to_float(low)


@cython.final
cdef class Workspace:
    cdef float[::1] maxima, scratch
    cdef uint64_t[::1] heap

    def __cinit__(self, Py_ssize_t size):
        self.maxima = np.empty(block_count(size), np.float32)
        self.scratch = np.empty(size, np.float32)
        self.heap = np.empty(size, np.uint64)

    def select_top_k(self, const float[::1] logits, int32_t[::1] ids, float[::1] values):
        cdef Py_ssize_t n = logits.shape[0], k = ids.shape[0], block, i
        assert 0 < k == values.shape[0] <= n <= self.heap.shape[0]
        cdef uint64_t* heap = &self.heap[0]
        cdef float* maxima = &self.maxima[0]
        cdef float bound
        with nogil:
            find_block_maxima(&logits[0], n, maxima)
            bound = bound_kth_largest(maxima, block_count(n), heap, k)
            memset(heap, 0, k * sizeof(uint64_t))
            for block in range(block_count(n)):
                if maxima[block] < bound:
                    continue
                for i in range(block * BLOCK, block * BLOCK + block_length(block, n)):
                    if not logits[i] < bound:  # admits NaN, so that the heap always fills with valid indices
                        push_if_larger(heap, k, make_sort_key(logits[i], i))
            for i in range(k - 1, -1, -1):
                ids[i] = get_key_index(heap[0])
                values[i] = logits[ids[i]]
                replace_heap_min(heap, i, heap[i])

    def compute_weights(self, float[::1] logits, double temperature, double top_p, double min_p):
        cdef Py_ssize_t n = logits.shape[0]
        assert 0 < n <= self.scratch.shape[0]
        cdef float* x = &logits[0]
        cdef float scale = <float>fmin(M_LOG2E / temperature, FLT_MAX)
        cdef float min_exponent = -125  # avoids denormals, which are slow
        cdef double total
        cdef float threshold
        with nogil:
            if top_p == 1:
                total = exponentiate(x, n, &self.maxima[0], scale, <float>fmax(log2(min_p), min_exponent))
            else:  # top-p applies first, so its total includes the mass that min-p removes
                total = exponentiate(x, n, &self.maxima[0], scale, min_exponent)
                threshold = find_nucleus_threshold(x, n, total, top_p, &self.scratch[0])
                total = zero_below(x, n, max_of(threshold, <float>min_p))
        return total


def search_cumulative(const float[::1] weights, double mass):
    cdef Py_ssize_t n = weights.shape[0], block, i, start = 0, index = 0
    cdef double preceding = 0, cumulative = 0
    cdef float block_mass
    with nogil:
        # If rounding puts `mass` beyond the total, both searches return the last nonzero weight.
        for block in range(block_count(n)):
            block_mass = reduce_block(&weights[block * BLOCK], block_length(block, n), sum_of)
            if block_mass > 0:
                start = block * BLOCK
                preceding = cumulative
                cumulative += block_mass
                if cumulative > mass:
                    break
        for i in range(start, min(start + BLOCK, n)):
            if weights[i] > 0:
                index = i
                preceding += weights[i]
                if preceding > mass:
                    break
    return index


@cython.final
cdef class Penalties:
    cdef double repetition, presence, frequency
    cdef Py_ssize_t size
    cdef int32_t[::1] slots  # by token id: 1 + its index in the arrays below, or 0 if it has none
    cdef int32_t[::1] tokens, counts
    cdef double[::1] biases, factors

    def __cinit__(self, Py_ssize_t vocab_size, double repetition, double presence, double frequency):
        self.repetition = repetition
        self.presence = presence
        self.frequency = frequency
        self.slots = np.zeros(vocab_size, np.int32)
        self.tokens, self.counts = np.empty((2, vocab_size), np.int32)
        self.biases, self.factors = np.empty((2, vocab_size), np.float64)

    def __len__(self):
        return self.size

    cdef Py_ssize_t get_slot(self, Py_ssize_t token) except -1:
        assert 0 <= token < self.slots.shape[0]
        cdef Py_ssize_t slot = self.size
        if not self.slots[token]:
            self.tokens[slot] = token
            self.counts[slot] = 0
            self.biases[slot] = 0
            self.factors[slot] = 1
            self.slots[token] = self.size = slot + 1
        return self.slots[token] - 1

    def set_bias(self, Py_ssize_t token, double bias):
        if bias != 0:
            self.biases[self.get_slot(token)] = bias

    cpdef void add_prompt_token(self, Py_ssize_t token):
        if self.repetition != 1:
            self.factors[self.get_slot(token)] = self.repetition

    def add_output_token(self, Py_ssize_t token):
        self.add_prompt_token(token)
        if self.presence != 0 or self.frequency != 0:
            self.counts[self.get_slot(token)] += 1

    def apply(self, float[::1] logits):
        assert logits.shape[0] == self.slots.shape[0]
        cdef Py_ssize_t i
        cdef double value
        with nogil:
            for i in range(self.size):
                value = logits[self.tokens[i]] + self.biases[i]
                if value > -INFINITY:
                    value = min(value * self.factors[i], 0.0) + max(value / self.factors[i], 0.0)
                    if self.counts[i]:
                        value -= self.presence + self.frequency * self.counts[i]
                    # Extreme settings must not produce an infinity, which the softmax would turn into NaN.
                    value = value if value < FLT_MAX else FLT_MAX
                    value = value if value > -FLT_MAX else -FLT_MAX
                logits[self.tokens[i]] = <float>value
