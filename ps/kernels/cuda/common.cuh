// What every kernel shares. Nothing here includes a header, so NVRTC alone can compile it.
//
// No kernel uses an atomic: one thread, or one warp, owns each number that it writes, and so a
// replayed log gives the same bits. Every index and offset has 64 bits.

typedef long long i64;

// Rows lie in pages of 2^shift rows. Within a row the columns lie side by side.
#define ROWS char* const* pages, i64 shift, i64 stride
#define ROW(slot) (pages[(slot) >> shift] + ((slot) & ((1LL << shift) - 1)) * stride)

#define WARP 32
#define WHOLE_WARP 0xFFFFFFFFu

__device__ inline i64 thread_index() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }

// Every lane gets the total, added up in the order of `row_mean`.
template <typename T>
__device__ inline T warp_sum(T x) {
  for (int half = WARP / 2; half > 0; half /= 2) x += __shfl_xor_sync(WHOLE_WARP, x, half);
  return x;
}

__device__ inline float load(const char* column, i64 j, i64 is_bfloat16) {
  if (!is_bfloat16) return ((const float*)column)[j];
  return __uint_as_float((unsigned)((const unsigned short*)column)[j] << 16);
}

// The roundings to bfloat16 mirror bfloat16.py, which also supplies the constants.
__device__ inline unsigned clipped_bits(float x) {
  return __float_as_uint(x > LARGEST ? LARGEST : x < -LARGEST ? -LARGEST : x);
}

__device__ inline unsigned short round_nearest(float x) {
  const unsigned bits = clipped_bits(x);
  return (bits + 0x7FFFu + ((bits >> 16) & 1u)) >> 16;
}

__device__ inline unsigned short round_stochastic(float value, i64 noise, i64 j) {
  unsigned x = (unsigned)(noise ^ (noise >> 32)) + (unsigned)j * COLUMN_STRIDE;
  x = (x ^ (x >> 16)) * FIRST_MIX;
  x = (x ^ (x >> 15)) * SECOND_MIX;
  return (clipped_bits(value) + (x >> 16)) >> 16;
}

// `noise` is null unless the weights are bfloat16. Any number of threads may set the alarm, since
// all write the same value.
__device__ inline void store_weight(
    char* row, i64 j, float value, const i64* noise, i64 k, i64* alarm) {
  if ((__float_as_uint(value) & 0x7F800000u) == 0x7F800000u) *alarm = 1;
  if (noise) {
    ((unsigned short*)row)[j] = round_stochastic(value, noise[k], j);
  } else {
    ((float*)row)[j] = value;
  }
}
