// The kernels that do not depend on the rule. Most run one thread for each of `count` numbers.

// Without `slots`, this reads consecutive rows from `first` on.
extern "C" __global__ void read_rows(ROWS, i64 offset, i64 width, i64 is_bfloat16,
                                     const i64* slots, i64 first, i64 count, float* out) {
  const i64 i = thread_index();
  if (i >= count) return;
  const i64 slot = slots ? slots[i / width] : first + i / width;
  if (slot >= 0) out[i] = load(ROW(slot) + offset, i % width, is_bfloat16);
}

// Without `values`, this writes `fill`.
extern "C" __global__ void write_rows(ROWS, i64 offset, i64 width, i64 is_bfloat16,
                                      const i64* slots, i64 count, const float* values, float fill) {
  const i64 i = thread_index();
  if (i >= count) return;
  const i64 slot = slots[i / width];
  char* column = ROW(slot) + offset;
  const float value = values ? values[i] : fill;
  if (is_bfloat16) {
    ((unsigned short*)column)[i % width] = round_nearest(value);
  } else {
    ((float*)column)[i % width] = value;
  }
}

// `is_bfloat16` describes the weights, which start each row. The average is always float32.
extern "C" __global__ void blend_rows(ROWS, i64 offset, i64 width, i64 is_bfloat16,
                                      const i64* slots, i64 count, const float* keep) {
  const i64 i = thread_index();
  if (i >= count) return;
  const i64 slot = slots[i / width];
  char* row = ROW(slot);
  float* average = (float*)(row + offset) + i % width;
  const float kept = keep[i / width], w = load(row, i % width, is_bfloat16);
  if (kept != 1.0f) *average = kept == 0.0f ? w : kept * *average + (1.0f - kept) * w;
}

// Adds the terms from `k` on, N at a time, while as many are left. The additions must be in order,
// but the N loads may be in flight together, so a long sum need not wait for memory at every term.
template <int N, typename Term>
__device__ inline void add_terms(Term term, const i64* members, const float* weights, i64& k,
                                 i64 end, float& sum) {
  for (; k + N <= end; k += N) {
    float terms[N];
    for (int n = 0; n < N; ++n) terms[n] = term(members[k + n]);
    if (weights) {
      for (int n = 0; n < N; ++n) terms[n] *= weights[k + n];
    }
    for (int n = 0; n < N; ++n) sum += terms[n];
  }
}

// Group g adds the terms from starts[g] up to starts[g + 1], in order. The first group goes on from
// `carried`, if that is given. Adding to minus zero changes no bit of a first term.
template <typename Term>
__device__ inline float group_sum(Term term, i64 g, i64 j, const i64* members, const float* weights,
                                  const i64* starts, const float* divisors, const float* carried) {
  float sum = carried && g == 0 ? carried[j] : -0.0f;
  i64 k = starts[g];
  const i64 end = starts[g + 1];
  add_terms<32>(term, members, weights, k, end, sum);
  add_terms<4>(term, members, weights, k, end, sum);
  add_terms<1>(term, members, weights, k, end, sum);
  return divisors ? sum / divisors[g] : sum;
}

// Member m stands for row m of `values`.
extern "C" __global__ void sum_groups(const float* values, const i64* members, const float* weights,
                                      const i64* starts, const float* divisors,
                                      const float* carried, i64 width, i64 count, float* sums) {
  const i64 i = thread_index();
  if (i >= count) return;
  const i64 j = i % width;
  const auto term = [=](i64 m) { return values[m * width + j]; };
  sums[i] = group_sum(term, i / width, j, members, weights, starts, divisors, carried);
}

// Member m stands for the weights in slot m or, if it is negative, for row -1 - m of `values`.
extern "C" __global__ void pool_rows(ROWS, i64 is_bfloat16, const float* values, const i64* members,
                                     const float* weights, const i64* starts, const float* divisors,
                                     const float* carried, i64 width, i64 count, float* sums) {
  const i64 i = thread_index();
  if (i >= count) return;
  const i64 j = i % width;
  const auto term = [=](i64 m) {
    return m < 0 ? values[(-1 - m) * width + j] : load(ROW(m), j, is_bfloat16);
  };
  sums[i] = group_sum(term, i / width, j, members, weights, starts, divisors, carried);
}

// One warp adds each of `count` segments. A row has `segments` of them, `length` numbers long.
extern "C" __global__ void square_sums(const float* values, i64 width, i64 segments, i64 length,
                                       i64 count, double* sums) {
  const i64 warp = thread_index() / WARP, lane = thread_index() % WARP;
  if (warp >= count) return;
  const float* row = values + warp / segments * width;
  const i64 start = warp % segments * length;
  double sum = 0.0;
  for (i64 j = start + lane; j < start + length && j < width; j += WARP) {
    sum += (double)row[j] * (double)row[j];
  }
  sum = warp_sum(sum);
  if (lane == 0) sums[warp] = sum;
}
