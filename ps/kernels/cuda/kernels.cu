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

// Group g adds the terms from starts[g] up to starts[g + 1], in order. Member m stands for the
// weights in slot m or, if it is negative, for row -1 - m of `values`. The first group goes on from
// `carried`, if that is given. Adding to minus zero changes no bit of a first term.
extern "C" __global__ void sum_groups(ROWS, i64 is_bfloat16, const float* values,
                                      const i64* members, const float* weights, const i64* starts,
                                      const float* divisors, const float* carried, i64 width,
                                      i64 count, float* sums) {
  const i64 i = thread_index();
  if (i >= count) return;
  const i64 g = i / width, j = i % width;
  float sum = carried && g == 0 ? carried[j] : -0.0f;
  for (i64 k = starts[g]; k < starts[g + 1]; ++k) {
    const i64 m = members[k];
    const float term = m < 0 ? values[(-1 - m) * width + j] : load(ROW(m), j, is_bfloat16);
    sum += weights ? term * weights[k] : term;
  }
  sums[i] = divisors ? sum / divisors[g] : sum;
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
