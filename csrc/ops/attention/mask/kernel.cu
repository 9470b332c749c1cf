// Packs a custom mask and makes its tile lists, as mask/tile_lists.h describes. A block takes one Q
// tile, so the parts of a mask's buffer that no request uses cost nothing.
#include "base/export.cuh"
#include "ops/attention/common/stop.cuh"
#include "ops/attention/mask/tile_lists.h"
#include "ptx/pdl.cuh"

namespace flashinfer_lite {
namespace {

constexpr int kWarps = kMaskThreads / kWarpSize;
constexpr int kMostTileWords = kMostMaskTileKeys / kWordBits;

// The product carries byte i, which is 0 or 1, to bit 28 + i.
FIL_DEVICE uint32_t pack_bools(uint4 bytes) {
  const auto nibble = [](uint32_t four) { return four * 0x10204080u >> 28; };
  return nibble(bytes.x) | nibble(bytes.y) << 4 | nibble(bytes.z) << 8 | nibble(bytes.w) << 12;
}

// The mask as it is given. Its bits count from the first row's start to the last row's end.
class GivenMask {
 public:
  FIL_DEVICE explicit GivenMask(const BatchParams& params)
      : mask_(params.mask), bits_(packed_bits(params)) {
    const bool is_flat =
        params.batch.mask_indptr || mask_.token_stride == params.kv_capacity * mask_.key_stride;
    columns_ = is_flat ? bits_ : params.kv_capacity;
  }

  FIL_DEVICE uint32_t word(int64_t index) const {
    const int64_t first = index * kWordBits;
    const int count = min_of<int64_t>(bits_ - first, kWordBits);
    uint32_t word = 0;
    if (mask_.key_stride == 1) {
      FIL_UNROLL
      for (int bit = 0; bit < kWordBits; bit += 8) {
        if (bit < count) word |= uint32_t{mask_.data[(first + bit) >> 3]} << bit;
      }
      return word;
    }
    int64_t row = 0, column = first;
    if (first >= columns_) row = first / columns_, column = first - row * columns_;
    const auto address = [&] {
      return mask_.data + ((row * mask_.token_stride + column * mask_.key_stride) >> 3);
    };
    if (mask_.key_stride == 8 && column + kWordBits <= columns_ &&
        reinterpret_cast<uintptr_t>(address()) % sizeof(uint4) == 0) {
      const auto* halves = reinterpret_cast<const uint4*>(address());
      return pack_bools(__ldcs(halves)) | pack_bools(__ldcs(halves + 1)) << 16;
    }
#pragma unroll 8
    for (int bit = 0; bit < count; ++bit) {
      word |= uint32_t{*address()} << bit;
      if (++column == columns_) column = 0, ++row;
    }
    return word;
  }

 private:
  const CustomMask& mask_;
  int64_t bits_, columns_;
};

// The last request whose lists start at or before this one.
FIL_DEVICE int request_of_list(const BatchParams& params, int list) {
  const Batch& batch = params.batch;
  int low = 0;
  for (int high = batch.size; high - low > 1;) {
    const int middle = (low + high) / 2;
    const int q_start = batch.q_indptr.at_or(middle, middle * batch.request_tokens).low;
    (first_list(params, middle, q_start) <= list ? low : high) = middle;
  }
  return low;
}

// Which of a word's keys lie in `keys`, which counts from the word's first.
FIL_DEVICE uint32_t bits_within(KeyRange keys) {
  const auto below = [](int end) { return __funnelshift_lc(~0u, 0, max_of(end, 0)); };
  return below(keys.end) & ~below(keys.begin);
}

struct TileClass {
  bool has_kept = false, has_hidden = false;
};

// Adds what one token makes of a KV tile. Keys outside its window count as neither kept nor hidden.
FIL_DEVICE void classify(const MaskTiles& mask, int64_t row_bit, KeyRange visible, int first_key,
                         TileClass& tile) {
  visible = visible & KeyRange{first_key, first_key + mask.tile_keys};
  if (visible.size() == 0) return;
  const int64_t bit = row_bit + first_key;
  const uint32_t* words = mask.bits + bit / kWordBits;
  FIL_UNROLL
  for (int i = 0; i < kMostTileWords; ++i) {
    const int key = first_key + i * kWordBits;
    const uint32_t counted = bits_within({visible.begin - key, visible.end - key});
    const uint32_t kept = __funnelshift_r(words[i], words[i + 1], uint32_t(bit));
    tile.has_kept |= (kept & counted) != 0;
    tile.has_hidden |= (~kept & counted) != 0;
  }
}

__global__ void __launch_bounds__(kMaskThreads, 2)
    attention_mask_tiles(const __grid_constant__ BatchParams params) {
  __shared__ uint32_t kept_tiles, partial_tiles;  // A bit for each lane's KV tile.
  const MaskTiles& mask = params.batch.mask_tiles;
  pdl_wait();
  pdl_launch_dependents();
  // Bad offsets would leave lists unwritten. There is a block for each request at least.
  check(load_request(params, blockIdx.x).q_len != kBadRequest, params);

  const Request request = load_request(params, request_of_list(params, blockIdx.x));
  const int tile_rows = params.schedule.tile_rows;
  const int row_tile = blockIdx.x - first_list(params, request.index, request.q_start);
  if (row_tile < 0 || row_tile >= ceil_div(max_of(rows_of(params, request), 0), tile_rows)) return;
  const int first_row = row_tile * tile_rows;
  const QTile tile{.first_row = first_row,
                   .rows = min_of(tile_rows, rows_of(params, request) - first_row)};
  const int first_token = tile.query(params, 0).token;
  const int end_token = tile.query(params, tile.rows).token + 1;
  const int64_t origin = packed_origin(params, request);
  const auto row_bit = [&](int token) {
    return origin + int64_t{token} * packed_pitch(params, request);
  };

  // Neighbouring blocks write the same value to the word in which their rows meet.
  const GivenMask given(params);
  const int64_t end_word = ceil_div<int64_t>(row_bit(end_token), kWordBits);
  for (int64_t word = row_bit(first_token) / kWordBits + threadIdx.x; word < end_word;
       word += kMaskThreads) {
    mask.bits[word] = given.word(word);
  }

  const KeyRange keys = unsplit_keys(params, {request, tile}).any;
  const int first_tile = keys.begin / mask.tile_keys * mask.tile_keys;
  uint32_t* list = mask.lists + int64_t{blockIdx.x} * mask.list_pitch;
  int count = 0;
  for (int chunk = first_tile; chunk < keys.end; chunk += kWarpSize * mask.tile_keys) {
    if (threadIdx.x == 0) kept_tiles = partial_tiles = 0;
    __syncthreads();
    const int first_key = chunk + lane_id() * mask.tile_keys;
    TileClass own;
    for (int token = first_token + threadIdx.x / kWarpSize; token < end_token; token += kWarps) {
      classify(mask, row_bit(token), visible_keys(params, request, token), first_key, own);
    }
    const uint32_t kept = __ballot_sync(kAllLanes, own.has_kept);
    const uint32_t hidden = __ballot_sync(kAllLanes, own.has_hidden);
    if (lane_id() == 0) atomicOr(&kept_tiles, kept), atomicOr(&partial_tiles, hidden);
    __syncthreads();
    if (threadIdx.x >= kWarpSize) continue;
    const uint32_t listed = kept_tiles, lane_bit = 1u << lane_id();
    if (listed & lane_bit) {
      const int run = __ffsll(~uint64_t{listed >> lane_id()}) - 1;
      list[1 + count + __popc(listed & (lane_bit - 1))] =
          ListedTile::of(first_key, run, partial_tiles & lane_bit).entry;
    }
    count += __popc(listed);
    __syncwarp();
  }
  if (threadIdx.x > 0) return;
  list[0] = count;
  if (count == 0) list[1] = first_tile;
}

}  // namespace

FIL_EXPORT_KERNELS(attention_mask_tiles)

}  // namespace flashinfer_lite
